"""What `patch` did."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(repr=False)
class PatchReport:
    """The modules that were patched, and those that look gated but were left alone.

    Names are those of ``model.named_modules()``, where the model itself is ``""``.
    """

    patched: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # name: reason
    details: dict[str, str] = field(default_factory=dict)  # patched name: class, extent, Gating

    def __repr__(self) -> str:
        if not self.patched and not self.skipped:
            return "glu_ext found no gated MLP"
        lines = [f"glu_ext patched {len(self.patched)} and skipped {len(self.skipped)} modules"]
        for verb, texts in (("patched", self.details), ("skipped", self.skipped)):
            groups: dict[str, list[str]] = {}
            for name, text in texts.items():
                groups.setdefault(text, []).append(name or "the model")
            for text, names in groups.items():
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                lines.append(f"  {verb} {names[0]}{more}: {text}")
        return "\n".join(lines)
