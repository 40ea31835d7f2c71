"""What a command keeps on disk: its work, its output folder and its records."""

from ._lease import LEASE
from ._output import Content, OutputFolder, cached_work, output_folder
from ._paths import public_argument, public_command, public_path
from ._records import Json, RecordFormat, digest, from_json, to_json
from ._work import Work, as_bytes, as_tensor, installed_version

__all__ = [
    "LEASE",
    "Content",
    "Json",
    "OutputFolder",
    "RecordFormat",
    "Work",
    "as_bytes",
    "as_tensor",
    "cached_work",
    "digest",
    "from_json",
    "installed_version",
    "output_folder",
    "public_argument",
    "public_command",
    "public_path",
    "to_json",
]
