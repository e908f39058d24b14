"""The files of a model folder that follow its source's: the config, tokenizer, template and sampling defaults."""

import hashlib
import json
from pathlib import Path

from ling_edge.chat.files import CHAT_FILES, PUBLISHED_CHAT_FILES, ChatFiles
from ling_edge.quant.sources.checkpoint import read_config
from ling_edge.quant.sources.source import Source

SMALL_FILES = ("config.json", *CHAT_FILES)
# The folder holds no remote code, and its quantization is the manifest's to describe.
_DROPPED_SETTINGS = ("auto_map", "quantization_config")


class SmallFiles:
    """Holds the small files for a checkpoint's conversion. They are read once, so their checksums stay true."""

    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint = checkpoint
        self._config = read_config(checkpoint / "config.json")
        kept = {key: value for key, value in self._config.items() if key not in _DROPPED_SETTINGS}
        self.contents = {"config.json": json.dumps(kept, indent=2).encode()}
        paths = [checkpoint / name for name in PUBLISHED_CHAT_FILES]
        self.contents |= {path.name: path.read_bytes() for path in paths if path.exists()}
        self.checksums = {name: hashlib.sha256(data).hexdigest() for name, data in self.contents.items()}
        self.digest = hashlib.sha256(repr(self.checksums).encode()).hexdigest()

    @classmethod
    def fetch(cls, source: Source) -> "SmallFiles":
        for name in PUBLISHED_CHAT_FILES:
            source.fetch_file(name)
        return cls(source.folder)

    def check(self) -> None:
        """Refuses unusable files before they are copied, so that the message names the original."""
        ChatFiles(self._checkpoint, self._config)

    def write(self, out: Path) -> None:
        for name, data in self.contents.items():
            (out / name).write_bytes(data)
