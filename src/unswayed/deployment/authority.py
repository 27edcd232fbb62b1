"""A private certificate authority: the `certs` command."""

import datetime
import ipaddress
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from unswayed.core.checkpoints import write_file
from unswayed.core.errors import require
from unswayed.core.names import require_name
from unswayed.deployment import kits

_VALID_DAYS = 3 * 365
_PEM = serialization.Encoding.PEM

Identity = tuple[x509.Certificate, Any]


def create(out: Path, hosts: Sequence[str], sites: Sequence[str]) -> None:
    require(hosts and sites, "Give --server, the name that sites will dial, and --sites a,b,c.")
    require(
        not out.exists() or not any(out.iterdir()),
        f"{out} is not empty. Change its sites with --add or --revoke, or choose another --out.",
    )
    _check_names(sites, taken=())
    names = x509.SubjectAlternativeName([_host_name(host) for host in hosts])
    authority = _issue("unswayed authority", None, [])
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    _write_kit(out / "ca", "authority", authority, authority)
    _write_kit(out / "server", "server", _issue("server", authority, [usage, names]), authority)
    change_sites(out, sites, ())


def change_sites(out: Path, add: Sequence[str], revoke: Sequence[str]) -> None:
    """The server admits only the certificates on its roster, so revoking is striking one off."""
    roster = dict(kits.read_kit(out / "server", "server").roster)
    for name in revoke:
        require_name("site", name, roster)
        del roster[name]
    _check_names(add, taken=list(roster))
    if add:
        kit = kits.read_kit(out / "ca", "authority")
        key = serialization.load_pem_private_key(kit.key, None)
        authority = x509.load_pem_x509_certificate(kit.certificate), key
    for name in add:
        site = _issue(name, authority, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])])
        _write_kit(out / name, "site", site, authority)
        roster[name] = kits.fingerprint(site[0].public_bytes(_PEM))
    _describe(out / "server", "server", roster=roster)


def _check_names(names: Sequence[str], taken: Sequence[str]) -> None:
    seen = {"ca", "server", *(name.lower() for name in taken)}
    for name in names:
        require(
            re.fullmatch(r"[A-Za-z0-9][\w.-]{0,62}", name, re.ASCII),
            f"'{name}' cannot name a site. Use up to 63 letters, digits, dots, dashes and _.",
        )
        require(name.lower() not in seen, f"The name '{name}' is taken. Choose another.")
        seen.add(name.lower())


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        require(
            re.fullmatch(r"[A-Za-z0-9.-]+", host),
            f"'{host}' is no host name or IP address. Give --server without a port.",
        )
        return x509.DNSName(host)


def _issue(name: str, issuer: Identity | None, extensions: Sequence[Any]) -> Identity:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(
        issuer_name=issuer[0].subject if issuer else subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),  # Clocks differ.
        not_valid_after=now + datetime.timedelta(days=_VALID_DAYS),
    ).add_extension(x509.BasicConstraints(not issuer, None if issuer else 0), critical=True)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    return builder.sign(issuer[1] if issuer else key, hashes.SHA256()), key


def _write_kit(folder: Path, role: str, identity: Identity, authority: Identity) -> None:
    certificate, key = identity
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_file(folder / kits.AUTHORITY, authority[0].public_bytes(_PEM))
    write_file(folder / kits.CERTIFICATE, certificate.public_bytes(_PEM))
    secret = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with open(
        folder / kits.KEY, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)
    ) as file:
        file.write(secret)
    _describe(folder, role)


def _describe(folder: Path, role: str, **more: Any) -> None:
    described = {"version": kits.KIT_VERSION, "role": role, "name": folder.name, **more}
    write_file(folder / kits.DESCRIPTION, json.dumps(described, indent=1))
