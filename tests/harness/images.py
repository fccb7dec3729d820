"""Makes OCI images. Equal input gives equal digests, so images that have a layer in common share it.

image = busybox(layer(file("etc/motd", "hi"), whiteout("bin/vi"), compression="zstd"), env={"A": "1"})
name = registry.push(image, "team/app:1")
"""

import functools
import gzip
import hashlib
import io
import json
import posixpath
import shutil
import subprocess
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Compression = Literal["gzip", "zstd", "plain"]

OCI = "application/vnd.oci.image"
DOCKER = "application/vnd.docker"
MTIME = 1_700_000_000
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def compress(data: bytes, compression: Compression) -> bytes:
    if compression == "zstd":
        return subprocess.run(["zstd", "-1", "--stdout"], input=data, capture_output=True, check=True).stdout
    return gzip.compress(data, 1, mtime=0) if compression == "gzip" else data


@dataclass
class Entry:
    """One member of a tar. Its name is written as it is given."""

    info: tarfile.TarInfo
    data: bytes = b""


def entry(
    path: str,
    kind: bytes,
    data: bytes = b"",
    *,
    mode: int = 0o644,
    uid: int = 0,
    gid: int = 0,
    mtime: int = MTIME,
    target: str = "",
    xattrs: Mapping[str, bytes] | None = None,
) -> Entry:
    """The functions below pass their keywords on to this one."""
    info = tarfile.TarInfo(path)
    info.type, info.size, info.mode, info.linkname = kind, len(data), mode, target
    info.uid, info.gid, info.mtime = uid, gid, mtime
    values = (xattrs or {}).items()
    info.pax_headers = {f"SCHILY.xattr.{name}": value.decode(errors="surrogateescape") for name, value in values}
    return Entry(info, data)


def file(path: str, data: bytes | str = b"", **more: Any) -> Entry:
    return entry(path, tarfile.REGTYPE, data.encode() if isinstance(data, str) else data, **more)


def folder(path: str, mode: int = 0o755, **more: Any) -> Entry:
    return entry(path, tarfile.DIRTYPE, mode=mode, **more)


def symlink(path: str, target: str, **more: Any) -> Entry:
    return entry(path, tarfile.SYMTYPE, mode=0o777, target=target, **more)


def hardlink(path: str, target: str, **more: Any) -> Entry:
    return entry(path, tarfile.LNKTYPE, target=target, **more)


def fifo(path: str, **more: Any) -> Entry:
    return entry(path, tarfile.FIFOTYPE, **more)


def device(path: str, kind: Literal["char", "block"], major: int, minor: int, **more: Any) -> Entry:
    made = entry(path, tarfile.CHRTYPE if kind == "char" else tarfile.BLKTYPE, **more)
    made.info.devmajor, made.info.devminor = major, minor
    return made


def whiteout(path: str) -> Entry:
    """Removes what the layers below have at `path`."""
    parent, name = posixpath.split(path)
    return file(posixpath.join(parent, f".wh.{name}"))


def opaque(path: str) -> Entry:
    """Hides all that the layers below have in the folder `path`."""
    return file(posixpath.join(path, ".wh..wh..opq"))


def tar(*entries: Entry) -> bytes:
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for member in entries:
            archive.addfile(member.info, io.BytesIO(member.data))
    return out.getvalue()


@dataclass
class Blob:
    """Bytes that are named by their digest: a layer, a configuration or a manifest."""

    data: bytes = field(repr=False)
    media_type: str
    annotations: dict[str, str] = field(default_factory=dict)

    @functools.cached_property
    def digest(self) -> str:
        return digest_of(self.data)

    def descriptor(self) -> dict[str, Any]:
        notes = {"annotations": self.annotations} if self.annotations else {}
        return {"mediaType": self.media_type, "digest": self.digest, "size": len(self.data), **notes}


@dataclass
class Layer:
    blob: Blob
    diff_id: str


def layer(*entries: Entry, compression: Compression = "gzip") -> Layer:
    return layer_from_tar(tar(*entries), compression)


def layer_from_tar(plain: bytes | Path, compression: Compression = "gzip") -> Layer:
    data = plain.read_bytes() if isinstance(plain, Path) else plain
    suffix = "" if compression == "plain" else f"+{compression}"
    return Layer(Blob(compress(data, compression), f"{OCI}.layer.v1.tar{suffix}"), digest_of(data))


def _document(value: object, media_type: str) -> Blob:
    return Blob(json.dumps(value).encode(), media_type)


@dataclass
class Image:
    """`platform` is as in `linux/arm64/v8`. With `docker`, the manifest has Docker's media types and not OCI's."""

    layers: Sequence[Layer]
    env: Mapping[str, str] = field(default_factory=dict)
    user: str = ""
    workdir: str = ""
    platform: str = "linux/amd64"
    docker: bool = False
    cmd: Sequence[str] = ()

    def platform_fields(self) -> dict[str, str]:
        return dict(zip(("os", "architecture", "variant"), self.platform.split("/"), strict=False))

    def config(self) -> Blob:
        env = [f"{name}={value}" for name, value in self.env.items()]
        config = {
            **self.platform_fields(),
            "config": {"Env": env, "User": self.user, "WorkingDir": self.workdir, "Cmd": self.cmd or None},
            "rootfs": {"type": "layers", "diff_ids": [each.diff_id for each in self.layers]},
        }
        return _document(config, f"{DOCKER}.container.image.v1+json" if self.docker else f"{OCI}.config.v1+json")

    def manifest(self) -> Blob:
        kind = f"{DOCKER}.distribution.manifest.v2+json" if self.docker else f"{OCI}.manifest.v1+json"
        own = {"mediaType": f"{DOCKER}.image.rootfs.diff.tar.gzip"} if self.docker else {}
        layers = [each.blob.descriptor() | own for each in self.layers]
        config = self.config().descriptor()
        return _document({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": layers}, kind)

    def blobs(self) -> Iterator[Blob]:
        """All of its parts, each after those that it names."""
        yield from (each.blob for each in self.layers)
        yield from (self.config(), self.manifest())


@dataclass
class Index:
    """One image for each of several platforms."""

    images: Sequence[Image]

    def manifest(self) -> Blob:
        kind = f"{OCI}.index.v1+json"
        manifests = [image.manifest().descriptor() | {"platform": image.platform_fields()} for image in self.images]
        return _document({"schemaVersion": 2, "mediaType": kind, "manifests": manifests}, kind)

    def blobs(self) -> Iterator[Blob]:
        for image in self.images:
            yield from image.blobs()
        yield self.manifest()


def write_layout(image: Image | Index, path: Path, tag: str = "latest") -> Path:
    """An OCI layout, as a folder."""
    top = image.manifest().descriptor() | {"annotations": {"org.opencontainers.image.ref.name": tag}}
    files = {f"blobs/{blob.digest.replace(':', '/')}": blob.data for blob in image.blobs()}
    files["oci-layout"] = json.dumps({"imageLayoutVersion": "1.0.0"}).encode()
    files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": [top]}).encode()
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path


def write_docker_archive(image: Image, path: Path, name: str = "app:1", compression: Compression = "plain") -> Path:
    """What `docker save` wrote before Docker 25. A layer that comes twice is a link the second time."""
    config = image.config()
    entries = [file(f"{config.digest.removeprefix('sha256:')}.json", config.data)]
    first: dict[str, str] = {}
    for place, each in enumerate(image.layers):
        own = f"{place:064x}/layer.tar"
        earlier = first.setdefault(each.diff_id, own)
        entries.append(file(own, each.blob.data) if earlier == own else symlink(own, f"../{earlier}"))
    config_name, *layers = (member.info.name for member in entries)
    entries.append(file("manifest.json", json.dumps([{"Config": config_name, "RepoTags": [name], "Layers": layers}])))
    path.write_bytes(compress(tar(*entries), compression))
    return path


def busybox_program() -> bytes:
    """The host's busybox, which is linked statically."""
    path = shutil.which("busybox")
    assert path, "install busybox-static"
    return Path(path).read_bytes()


@functools.cache
def busybox_entries() -> tuple[Entry, ...]:
    """A root like Alpine's: /bin/sh and the other applets, but no bash and no package manager."""
    applets = subprocess.check_output(["busybox", "--list-full"], text=True).split()
    folders = ["bin", "dev", "etc", "home", "proc", "run", "sbin", "sys", "usr", "usr/bin", "usr/sbin", "var"]
    return (
        *(folder(name) for name in folders),
        folder("root", 0o700),
        folder("tmp", 0o1777),
        file("bin/busybox", busybox_program(), mode=0o755),
        *(symlink(name, "/bin/busybox") for name in applets if posixpath.basename(name) != "busybox"),
        file("etc/passwd", "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/sbin/nologin\n"),
        file("etc/group", "root:x:0:root\nnobody:x:65534:\n"),
    )


@functools.cache
def busybox_layer() -> Layer:
    return layer(*busybox_entries())


def busybox(*more: Layer, env: Mapping[str, str] | None = None, **config: Any) -> Image:
    """`busybox_layer()` with more layers on top. The keywords are `Image`'s."""
    return Image([busybox_layer(), *more], {"PATH": PATH, **(env or {})}, **config)


def distroless(*more: Layer, **config: Any) -> Image:
    """One static program, /app/echo, with no shell, no /etc and no /tmp."""
    return Image([layer(folder("app"), file("app/echo", busybox_program(), mode=0o755)), *more], **config)
