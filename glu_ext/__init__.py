from .reference import Gating
