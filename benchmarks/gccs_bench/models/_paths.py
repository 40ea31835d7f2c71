"""Keep absolute paths out of the models that we write, since people pass such files on."""

from pathlib import Path, PurePosixPath, PureWindowsPath


def without_root(text: str) -> str:
    """Cut an absolute path to its last name, and return any other text as it is."""
    is_absolute = PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute()
    return PureWindowsPath(text).name or text if is_absolute else text


def relative_name(name: str, folder: Path) -> str:
    """Rewrite an absolute path so that `found_near` finds it from `folder`, if it lies near."""
    if not (path := Path(name).expanduser()).is_absolute():
        return name
    path = path.resolve()
    # The root is left out, since a path from there is as telling as the absolute one.
    shared = (parent for parent in folder.resolve().parents[:-1] if parent in path.parents)
    # Without its dot, a path such as models/base could be taken for a name on a hub.
    return f"./{path.relative_to(next(shared, path.parent)).as_posix()}"


def found_near(name: str, folder: Path) -> str:
    """Return the folder that `relative_name` called `name`, or else `name` as it is."""
    near = (parent / name for parent in folder.resolve().parents[:-1] if name.startswith("./"))
    return str(next(filter(Path.is_dir, near), name))
