import json
from pathlib import Path
from typing import Any

from ling_edge.errors import LingEdgeError
from ling_edge.format.integrity import refuse_pointer


def read_json(path: Path) -> dict[str, Any]:
    refuse_pointer(path)
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise LingEdgeError(f"{path} is missing. Download or copy the model's folder again, whole.") from None
    except (ValueError, RecursionError) as error:
        raise LingEdgeError(f"{path} is not valid JSON ({error}). Mend it or download it again.") from None
    if not isinstance(content, dict):
        raise LingEdgeError(f"{path} does not hold a JSON object. Mend it or download it again.")
    return content
