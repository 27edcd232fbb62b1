"""A kit is the folder of certificates that one party holds."""

import hashlib
import json
import ssl
from dataclasses import dataclass
from pathlib import Path

from unswayed.core.checkpoints import require_version
from unswayed.core.errors import UnswayedError, require

KIT_VERSION = 1
DESCRIPTION, AUTHORITY, CERTIFICATE, KEY = "kit.json", "ca.pem", "certificate.pem", "key.pem"


def fingerprint(certificate_pem: bytes) -> str:
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate_pem.decode().strip())).hexdigest()


@dataclass(frozen=True)
class Kit:
    """Attributes:
    roster: In the server's kit, each admitted site's name and certificate fingerprint.
    """

    folder: Path
    name: str
    roster: dict[str, str]
    authority: bytes
    certificate: bytes
    key: bytes

    def __repr__(self) -> str:
        return f"Kit({self.folder})"


def read_kit(folder: str | Path | None, role: str) -> Kit:
    require(folder, f"Give the {role}'s kit with --kit. `unswayed certs` makes the kits.")
    folder = Path(folder or "")
    try:
        described = json.loads((folder / DESCRIPTION).read_bytes())
        version, found, name = described["version"], described["role"], described["name"]
        files = [(folder / file).read_bytes() for file in (AUTHORITY, CERTIFICATE, KEY)]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UnswayedError(
            f"'{folder}' is no whole kit ({error}). Give one folder that `unswayed certs` made."
        ) from error
    require_version(folder / DESCRIPTION, version, KIT_VERSION)
    require(found == role, f"{folder} is the kit of a {found}, but this needs that of a {role}.")
    return Kit(folder, name, described.get("roster", {}), *files)
