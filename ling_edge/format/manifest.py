"""The file that makes a folder a ling-edge model. It is written last, so a folder without it never loads."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ling_edge.errors import LingEdgeError
from ling_edge.format.architecture import MOST_MTP_LAYERS
from ling_edge.format.json_file import read_json
from ling_edge.format.schemes import SCHEMES, Scheme

MANIFEST = "ling-edge.json"
FORMAT_VERSION = 2  # it adds two schemes and some optional fields to 1, so both are read alike


@dataclass(frozen=True)
class Coverage:
    """What calibration read, and where it went."""

    text: str  # "default", or the name of the user's file
    tokens: int
    routed: dict[str, list[int]]  # the tokens that reached each expert, by the name of its tensor


@dataclass(frozen=True)
class Manifest:
    source: str  # a hub id with its revision, or a folder's name
    release: str  # what the source held: bf16, fp8 or int4
    mtp_layers: int  # those really stored: transformers drops them, yet leaves them in the config
    schemes: dict[str, Scheme]  # of every packed tensor, by its name
    method: str | None = None  # that rounded the int4 experts
    calibration: Coverage | None = None
    checksums: dict[str, str] = field(default_factory=dict)  # SHA-256, by file
    fingerprint: str | None = None  # of the source's contents and the options

    @property
    def expert_schemes(self) -> dict[int, Scheme]:
        """Of the routed experts, by layer."""
        return {int(name.split(".")[1]): scheme for name, scheme in self.schemes.items() if name.endswith(".experts")}

    def to_json(self) -> str:
        schemes = {name: scheme.name for name, scheme in self.schemes.items()}
        fields = vars(self) | {"schemes": schemes, "calibration": self.calibration and asdict(self.calibration)}
        return json.dumps({"format_version": FORMAT_VERSION} | fields, indent=1)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        if not path.is_file():
            raise LingEdgeError(
                f"{folder} is not a finished ling-edge model: it has no {MANIFEST}. "
                "Make one with `ling-edge quantize`, which goes on from where it was stopped."
            )
        fields = read_json(path)
        if fields.get("format_version") not in range(1, FORMAT_VERSION + 1):
            raise LingEdgeError(
                f"{folder} is in format version {fields.get('format_version')}, and this ling-edge reads versions "
                f"1 to {FORMAT_VERSION}. Use the ling-edge that wrote it, or quantize again."
            )
        known = {scheme.name: scheme for scheme in SCHEMES}
        try:
            schemes = {name: known[scheme] for name, scheme in fields["schemes"].items()}
            rounding = fields.get("method"), Coverage(**fields["calibration"]) if fields.get("calibration") else None
            checksums = {Path(name).name: str(value) for name, value in fields.get("checksums", {}).items()}
            origin = fields["source"], fields["release"], range(MOST_MTP_LAYERS + 1).index(fields["mtp_layers"])
            return cls(*origin, schemes, *rounding, checksums, fields.get("fingerprint"))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise LingEdgeError(
                f"{path} is damaged or from a newer ling-edge ({error}). Upgrade ling-edge, or quantize again."
            ) from None
