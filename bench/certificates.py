"""Certificates for benchmarks and tests, made with the openssl command."""

import subprocess
from pathlib import Path

_NEW_KEY = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]


def _openssl(*words: object) -> None:
    subprocess.run(["openssl", *map(str, words)], check=True, capture_output=True)


class Authority:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self.file, self._key = folder / f"{name}.pem", folder / f"{name}.key"
        _openssl(
            "req",
            "-x509",
            *_NEW_KEY,
            "-subj",
            f"/CN={name}",
            "-keyout",
            self._key,
            "-out",
            self.file,
        )

    def settings(self, name: str, days: int = 30) -> dict[str, str]:
        """The environment of one who holds a new certificate. With days=-1 it has expired."""
        request, file, key = (self._folder / f"{name}.{kind}" for kind in ("csr", "pem", "key"))
        _openssl("req", *_NEW_KEY, "-subj", f"/CN={name}", "-keyout", key, "-out", request)
        signer = ["-CA", self.file, "-CAkey", self._key]
        _openssl("x509", "-req", "-in", request, *signer, "-days", days, "-out", file)
        return {
            "PLAIT_TLS_CA": str(self.file),
            "PLAIT_TLS_CERT": str(file),
            "PLAIT_TLS_KEY": str(key),
        }
