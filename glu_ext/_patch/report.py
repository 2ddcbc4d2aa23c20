"""What `patch` did."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(repr=False)
class PatchReport:
    """The modules that were patched, and those that were left alone, with the reasons.

    Names are those of ``model.named_modules()``, where the model itself is ``""``.
    """

    patched: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # name: reason
    details: dict[str, str] = field(default_factory=dict)  # patched name: class, extent, Gating
    linears: list[str] = field(default_factory=list)  # the `nn.Linear`s that run on `linear`

    def __repr__(self) -> str:
        lines = [f"glu_ext patched {len(self.patched)} and skipped {len(self.skipped)} modules"]
        if not self.patched and not self.skipped:
            lines = ["glu_ext found no gated MLP"]
        if self.linears:
            lines.append(f"  glu_ext.linear runs {_listed(self.linears)}")
        for verb, texts in (("patched", self.details), ("skipped", self.skipped)):
            groups: dict[str, list[str]] = {}
            for name, text in texts.items():
                groups.setdefault(text, []).append(name)
            lines += [f"  {verb} {_listed(names)}: {text}" for text, names in groups.items()]
        return "\n".join(lines)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return f"{names[0] or 'the model'}{more}"
