"""Temporary TLS credentials for the local cluster."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def generate_tls_credentials() -> dict[str, str]:
    """Return keyword arguments for Dask's `Security`, with a new elliptic-curve key and a self-signed certificate.

    `Security.temporary()` is not used because it takes about 0.14 s to generate an RSA key.
    """
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=mrflow")
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),  # Tolerate backward adjustments of the system clock.
        not_valid_after=now + timedelta(days=365),
    )
    certificate_pem = builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM).decode()
    private_key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    credentials = {"tls_ca_file": certificate_pem}
    for role in "client", "scheduler", "worker":
        credentials |= {f"tls_{role}_key": private_key_pem, f"tls_{role}_cert": certificate_pem}
    return credentials
