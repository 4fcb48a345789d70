"""The secrets of a tenant database: the API key pepper and the credential encryption keys."""

import base64
import hmac
import re
import secrets
import sqlite3
from pathlib import Path
from typing import Annotated, NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import AfterValidator, PositiveInt

from ketlab.errors import SettingError
from ketlab.settings import EnvironmentSettings, LongSecret, define_setting, read_environment

API_KEY_PATTERN = re.compile(r"tymcp_([0-9a-f]{16})_[A-Za-z0-9_-]{43}")  # group 1 is the key id
_ENCRYPTION_KEY_PREFIX = "TIANYAN_CREDENTIAL_ENCRYPTION_KEY_V"
_ENCRYPTION_KEY_BYTES = 32
_NONCE_BYTES = 12


def _require_absolute_path(path: Path) -> Path:
    if not path.is_absolute():
        raise ValueError("must be an absolute path")
    return path


class TenantSettings(EnvironmentSettings):
    """The settings of `multi_tenant` mode."""

    database: Annotated[Path, AfterValidator(_require_absolute_path)] = define_setting(
        "TIANYAN_DATABASE_PATH", "Required. Absolute path of the tenant database"
    )
    pepper: LongSecret = define_setting(
        "TIANYAN_API_KEY_PEPPER", "Required. HMAC key for hashing API keys; at least 32 bytes"
    )
    key_version: PositiveInt = define_setting(
        "TIANYAN_CREDENTIAL_ENCRYPTION_KEY_VERSION",
        f"Required. Version n of the `{_ENCRYPTION_KEY_PREFIX}n` (Base64 of 32 bytes) that "
        "encrypts newly bound Tianyan keys",
    )
    requests_a_minute: PositiveInt = define_setting(
        "KETLAB_MAX_TENANT_REQUESTS", "Maximum HTTP requests per tenant per minute", default=3000
    )


class DecryptionError(Exception):
    """The record's encryption key is unset or incorrect, or the record was modified."""


class EncryptedCredential(NamedTuple):
    """An AES-GCM-encrypted Tianyan key, in the column order of `sdk_credentials`."""

    ciphertext: bytes
    nonce: bytes
    key_version: int


def _create_cipher(variable: str, encoded_key: str, pepper: bytes) -> AESGCM:
    try:
        key = base64.b64decode(encoded_key, validate=True)
    except ValueError:
        key = b""
    if len(key) != _ENCRYPTION_KEY_BYTES:
        raise SettingError(
            variable, f"must be the Base64 encoding of exactly {_ENCRYPTION_KEY_BYTES} bytes"
        )
    if pepper in (key, encoded_key.encode()):
        raise SettingError(variable, "must differ from TIANYAN_API_KEY_PEPPER")
    return AESGCM(key)


def generate_tenant_secrets(key_version: int) -> dict[str, str]:
    """Return new secrets by environment variable name.

    Only `key_version` 1 includes a pepper, because a new pepper invalidates every API key.
    """
    variables = {}
    if key_version == 1:
        variables[TenantSettings.get_variable_name("pepper")] = secrets.token_urlsafe(32)
    variables[TenantSettings.get_variable_name("key_version")] = str(key_version)
    encoded_key = base64.b64encode(secrets.token_bytes(_ENCRYPTION_KEY_BYTES)).decode()
    variables[f"{_ENCRYPTION_KEY_PREFIX}{key_version}"] = encoded_key
    return variables


class Keyring:
    """The pepper and every version of the encryption key that the environment defines."""

    def __init__(self, settings: TenantSettings) -> None:
        self._pepper = settings.pepper.get_secret_value().encode()
        self.current_version = settings.key_version
        self._ciphers: dict[int, AESGCM] = {}
        for variable, encoded_key in read_environment().items():
            if match := re.fullmatch(f"{_ENCRYPTION_KEY_PREFIX}([0-9]+)", variable):
                version = match[1]
                if version.startswith("0"):
                    raise SettingError(
                        variable, "the version must be a positive integer with no leading zero"
                    )
                self._ciphers[int(version)] = _create_cipher(variable, encoded_key, self._pepper)
        if self.current_version not in self._ciphers:
            raise SettingError(
                f"{_ENCRYPTION_KEY_PREFIX}{self.current_version}",
                "is required, because TIANYAN_CREDENTIAL_ENCRYPTION_KEY_VERSION selects it",
            )

    def hash_api_key(self, api_key: str) -> bytes:
        """Return the HMAC-SHA256 of `api_key` under the pepper."""
        return hmac.digest(self._pepper, api_key.encode(), "sha256")

    def compute_pepper_tag(self, key_id: str) -> bytes:
        """Return a tag that identifies an API key's pepper without requiring the key itself."""
        return self.hash_api_key(key_id)

    def encrypt_credential(self, tenant_id: str, open_id: str) -> EncryptedCredential:
        """Encrypt `open_id` with the current key version.

        `tenant_id` is the associated data, so a row copied to another tenant fails to decrypt.
        """
        nonce = secrets.token_bytes(_NONCE_BYTES)
        cipher = self._ciphers[self.current_version]
        ciphertext = cipher.encrypt(nonce, open_id.encode(), tenant_id.encode())
        return EncryptedCredential(ciphertext, nonce, self.current_version)

    def decrypt_credential(self, row: sqlite3.Row) -> str:
        """Return the Tianyan key in an `sdk_credentials` row, or raise DecryptionError."""
        try:
            cipher = self._ciphers[row["key_version"]]
            plaintext = cipher.decrypt(row["nonce"], row["ciphertext"], row["tenant_id"].encode())
            return plaintext.decode()
        except (KeyError, InvalidTag, ValueError, TypeError):
            raise DecryptionError from None
