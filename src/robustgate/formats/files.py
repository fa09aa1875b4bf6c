"""Gets a victim's files onto the disk, and refuses those that cannot be what they claim."""

import re
import zipfile
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from robustgate.config.base import is_on_hub
from robustgate.core.errors import GateError, blame, shown
from robustgate.core.project import sha256
from robustgate.formats.base import VictimSpec

MOST_UNPACKED_BYTES = 32 * 2**30
_LFS_POINTER = b"version https://git-lfs"
_SNAPSHOT = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/([^/]+)/(.+)")


def downloaded(path: Path, *, is_folder: bool = False) -> Path:
    return _downloaded(path, is_folder)[0]


def as_hub_address(written: str, folder: Path) -> str:
    """Return `owner/repo` as an address on the Hub, unless `folder` has such an `owner`."""
    match = re.fullmatch(r"(\w[\w.-]*)/\w[\w-]*(\.\d[\w-]*)*(@[\w.-]+)?", written.strip())
    return f"hf://{match[0]}" if match and not (folder / match[1]).exists() else written


def names_a_folder(path: Path) -> bool:
    """Whether an address on the Hub is a whole repository, or ends in no file's suffix."""
    return is_on_hub(path) and (len(path.parts) == 3 or not path.suffix)


def _usual_companions(file: PurePosixPath) -> list[PurePosixPath]:
    """A download brings one file, and loading looks beside it for these."""
    if file.suffix == ".onnx":
        return [file.with_name(f"{file.name}{end}") for end in (".data", "_data")]
    if file.suffix != ".zip":
        return []
    own = re.sub(r"(_\d+_steps)?$", r"_vecnormalize\1", file.stem, count=1)
    run = re.fullmatch(r"(.+-v\d+)_\d+", file.parent.name)
    folders = (file.parent, file.parent / (run[1] if run else file.stem))
    names = ("config.yml", "args.yml", "env_kwargs.yml", "vec_normalize.pkl", "vecnormalize.pkl")
    return [file.with_name(f"{own}.pkl"), *(folder / x for folder in folders for x in names)]


def _downloaded(path: Path, is_folder: bool) -> tuple[Path, list[str]]:
    """With a note if the Hub could not be asked for the file's companions."""
    if not is_on_hub(path):
        return path, []
    address = path.as_posix().replace("hf:/", "hf://", 1)
    match = re.fullmatch(r"hf://([^/]+/[^/@]+)(?:@([^/]+))?(?:/(.+))?", address)
    if match is None or not (match[3] or is_folder):
        raise GateError(
            f"expected hf://owner/repo/file or hf://owner/repo@revision/file: {address}"
        )
    if find_spec("huggingface_hub") is None:
        raise GateError(f"{address} needs robustgate's [hub] extra")
    import huggingface_hub

    if is_folder:
        inside = PurePosixPath(match[3] or "")
        folder = inside.parent if inside.suffix else inside
        # A run that pushed every step keeps them beside its final policy.
        unread = ["*training_state/*", "*.mp4", *([] if folder.name else ["checkpoints/*"])]
        with blame(f"cannot download {address}, and there is no such local folder"):
            snapshot = huggingface_hub.snapshot_download(
                match[1],
                revision=match[2],
                allow_patterns=str(folder / "*"),
                ignore_patterns=unread,
            )
        return Path(snapshot, inside), [f"The checkpoint is {address} at {Path(snapshot).name}."]
    fetch, notes = partial(huggingface_hub.hf_hub_download, match[1], revision=match[2]), []
    with blame(f"cannot download {address}"):
        local = Path(fetch(match[3]))
        mirrors_the_repository = local.as_posix().endswith(match[3])
        for name in _usual_companions(PurePosixPath(match[3])) if mirrors_the_repository else ():
            try:
                fetch(str(name))
            except FileNotFoundError:  # not in the cache, and the Hub is out of reach
                notes = [f"The Hub was out of reach: only cached files count beside {address}."]
            except huggingface_hub.errors.EntryNotFoundError:
                continue
    return local, notes


def require_sound(path: Path) -> None:
    if not path.exists():
        raise GateError(f"no such file: {shown(path)}")
    if path.is_dir():
        return
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise GateError(
                f"{shown(path)} is a Git LFS pointer, not the file. Run `git lfs pull`."
            )
    if zipfile.is_zipfile(path):
        with blame(f"{shown(path)} is truncated or damaged"), zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > MOST_UNPACKED_BYTES:
            raise GateError(
                f"{shown(path)} unpacks to {unpacked / 2**30:.0f} GiB, and the limit is "
                f"{MOST_UNPACKED_BYTES // 2**30}"
            )


def on_disk(spec: VictimSpec) -> VictimSpec:
    """The spec with local paths. A pinned checkpoint is verified before anything reads it."""
    for key, path in spec.files().items():
        local, notes = _downloaded(path, spec.IS_FOLDER)
        spec = spec.model_copy(update={key: local}).noting(*notes)
    for path in spec.files().values():
        require_sound(path)
    if spec.sha256 and spec.checkpoint:
        if spec.checkpoint.is_dir():
            raise GateError("`sha256` pins one file, so name that file as the checkpoint")
        if (actual := sha256(spec.checkpoint)) != spec.sha256:
            raise GateError(
                f"{shown(spec.checkpoint)} has the SHA-256 {actual}, not the pinned {spec.sha256}"
            )
    return spec


def is_in_snapshot(path: Path) -> bool:
    return bool(_SNAPSHOT.fullmatch(path.as_posix()))


def fetched_beside(checkpoint: Path, name: str) -> Path:
    """The path of `name` in the checkpoint's folder, whether or not there is such a file."""
    path = checkpoint.parent / name
    if not path.exists() and (match := _SNAPSHOT.fullmatch(path.as_posix())):
        with suppress(GateError):
            return downloaded(Path("hf://{}/{}@{}/{}".format(*match.groups())))
    return path
