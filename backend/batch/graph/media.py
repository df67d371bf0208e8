"""The kinds of file that nodes take from ComfyUI's input folder, and one on this machine."""

import os
from pathlib import Path

_SUFFIXES = {
    "image": "png jpg jpeg jfif webp gif bmp tif tiff avif heic exr",
    "video": "mp4 m4v mov webm mkv avi mpg mpeg wmv",
    "audio": "wav mp3 flac ogg opus m4a aac aif aiff",
    "file": "glb gltf obj fbx stl ply spz splat ksplat usdz",
    "latent": "latent",
}
_KINDS = {f".{suffix}": kind for kind, listed in _SUFFIXES.items() for suffix in listed.split()}


def kind_of(name: object) -> str | None:
    return _KINDS.get(os.path.splitext(str(name))[1].lower())


class LocalFile(str):
    """Its name as the user wrote it. It is uploaded before a job needs it."""

    path: Path

    @classmethod
    def at(cls, path: Path, written: str) -> "LocalFile":
        file = cls(written)
        file.path = path
        return file
