"""Reading YAML, commented JSON and TOML.

A file that people write becomes a tree in which every scalar is the text as typed, and knows where it was typed. A
large document, such as an API's description, becomes plain dicts and lists.
"""

from .data import as_data, parse_data
from .errors import ConfigError, InvalidYaml, TooManyValues
from .files import is_yaml, read, read_text
from .jsonc import parse_json, without_comments, without_trailing_commas
from .toml import parse_toml, toml_data
from .tree import Pairs, Text, entries
from .yaml_tree import parse_yaml

__all__ = [
    "ConfigError",
    "InvalidYaml",
    "Pairs",
    "Text",
    "TooManyValues",
    "as_data",
    "entries",
    "is_yaml",
    "parse_data",
    "parse_json",
    "parse_toml",
    "parse_yaml",
    "read",
    "read_text",
    "toml_data",
    "without_comments",
    "without_trailing_commas",
]
