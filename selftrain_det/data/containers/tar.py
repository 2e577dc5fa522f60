"""Uncompressed tar files, such as WebDataset's shards."""

import tarfile
import zlib
from collections.abc import Iterator

from selftrain_det.data.containers.base import Container, Member
from selftrain_det.data.file_names import is_image_name


class TarContainer(Container):
    def list_members(self) -> Iterator[Member]:
        if self.path.suffix.lower() != ".tar":
            raise ValueError("a compressed archive cannot be read in parts. Decompress it to .tar")
        try:
            with tarfile.open(self.path, "r:") as archive:
                for entry in archive:
                    parts = [x for x in entry.name.split("/") if x not in ("", ".")]
                    parts = ["__" if part == ".." else part for part in parts]
                    is_hidden = any(x.startswith(".") or x == "__MACOSX" for x in parts)
                    if entry.isreg() and parts and is_image_name(parts[-1]) and not is_hidden:
                        name = "/".join(parts).encode(errors="backslashreplace").decode()
                        yield Member(name, entry.offset_data, entry.size)
                # tarfile ends silently at a damaged header. A whole archive ends in zeros.
                if self.read(Member("", archive.offset, 1)) != b"\0":
                    raise ValueError(f"it is damaged or truncated after {archive.offset} bytes")
        except tarfile.TarError as error:
            raise ValueError(f"it is not a complete tar file ({error})") from error

    def read(self, member: Member) -> bytes:
        with self.path.open("rb") as file:
            file.seek(member.position)
            return file.read(member.size)

    def compute_checksum(self, member: Member) -> int:
        return zlib.crc32(self.read(member))
