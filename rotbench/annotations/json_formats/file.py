"""A parsed JSON file, and the helpers that its formats share."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rotbench.annotations.records import Collector, NotLabels, Part, ReadSettings
from rotbench.errors import InputError

# Each format has one of these keys. A broken file with none of them is treated as an unrelated file.
_KEYS = re.compile(rb'"(annotations|shapes|image_id|original_width|FeatureCollection)"')


def _decoded(data: bytes) -> Any:
    """Decode JSON with msgspec, which is three times as fast as the standard library.

    If that fails, use `json`, which accepts a byte-order mark and NaN, and reports the line of an error.
    """
    import msgspec

    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return json.loads(data)


class JsonFile:
    """A parsed JSON file. For newline-delimited JSON (NDJSON), `root` is the list of the lines' values."""

    def __init__(self, path: Path, data: bytes, settings: ReadSettings) -> None:
        self.path, self.settings = path, settings
        self._refusal = InputError if _KEYS.search(data) else NotLabels
        if path.suffix.lower() == ".ndjson":
            lines = enumerate(data.removeprefix(b"\xef\xbb\xbf").splitlines(), 1)
            self.root: Any = [self._parse(text, line) for line, text in lines if text.strip()]
        else:
            self.root = self._parse(data, 1)

    def _parse(self, data: bytes, first_line: int) -> Any:
        try:
            return _decoded(data)
        except RecursionError:
            raise InputError(f"{self.path} is nested deeper than the limit of about 1,000 levels") from None
        except json.JSONDecodeError as error:
            problem = error.msg
            if problem == "Extra data":
                problem += "; if this is NDJSON, with one record per line, give it the suffix .ndjson"
            raise self._refusal(
                f"{self.path}:{first_line + error.lineno - 1}: broken JSON: {problem}"
            ) from None
        except UnicodeError:
            raise self._refusal(f"{self.path} is not UTF-8 text; save it as UTF-8") from None
        except ValueError:
            raise self._refusal(f"{self.path} holds a number of thousands of digits") from None

    def has(self, *keys: str) -> bool:
        return isinstance(self.root, dict) and all(key in self.root for key in keys)

    def lists(self, *keys: str) -> bool:
        """Return whether the root is a list whose first item has these keys."""
        first = self.root[0] if isinstance(self.root, list) and self.root else None
        return isinstance(first, dict) and all(key in first for key in keys)

    def collect(self, fill: Callable[[Any, Collector], None]) -> Part:
        """Build a part with `fill`. A missing key or a wrong type in it becomes an error message."""
        collector = Collector(self.path, self.settings)
        try:
            fill(self.root, collector)
            part = collector.part()
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            if isinstance(error, TypeError | AttributeError):
                problem = "a value has the wrong type, such as text or null in place of a number"
            raise InputError(f"{self.path}, box {len(collector) + 1}: {problem[:200]}") from None
        return part


def flat_points(pairs: list[list[float]]) -> list[float]:
    return [number for x, y in pairs for number in (x, y)]
