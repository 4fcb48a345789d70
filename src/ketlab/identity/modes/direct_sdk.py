"""The `direct_sdk` mode: callers send their Tianyan key as the Bearer token, and none is stored."""

import hmac
import logging
import secrets
from weakref import WeakValueDictionary

from cachetools import LRUCache

from ketlab.cloud.journal import open_journal_database
from ketlab.cloud.tianyan.auth import MAX_KEY_LENGTH, Account
from ketlab.cloud.tianyan.transport import HttpTransport
from ketlab.errors import CloudError
from ketlab.identity.caller import Caller, HttpError, IdentityMode
from ketlab.identity.rate_limit import GLOBAL_KEY, FixedWindowRateLimiter
from ketlab.settings import (
    BooleanString,
    EnvironmentSettings,
    LongSecret,
    SettingName,
    Settings,
    define_setting,
    load_from_environment,
)

logger = logging.getLogger("ketlab")
_KEY_SETUP_HINT = "Send the connection key from your Tianyan console as the Bearer token."
_INVALID_CREDENTIAL_CODE = "invalid_sdk_credential"
_LOGIN_RETRY_SECONDS = 5
_VARIABLE_PREFIX = "TIANYAN_DIRECT_SDK_"
# Maps a settings field to the value that disables its security check.
_DISABLING_VALUES: dict[SettingName, str] = {
    "verify": "false",
    "enforcement": "shadow",
    "rate_limit": "false",
}


class DirectSdkSettings(EnvironmentSettings):
    """The settings of `direct_sdk` mode."""

    fingerprint_key: LongSecret = define_setting(
        _VARIABLE_PREFIX + "FINGERPRINT_KEY",
        "Required. HMAC key for hashing callers' Tianyan keys; at least 32 bytes",
    )
    verify: BooleanString = define_setting(
        _VARIABLE_PREFIX + "VERIFY_OPENID",
        "Whether to verify a key by logging in to Tianyan before serving its requests",
        default="true",
    )
    enforcement: str = define_setting(
        _VARIABLE_PREFIX + "AUTH_ENFORCEMENT",
        "`enforce` rejects a request that fails verification; `shadow` logs it and serves it",
        default="enforce",
        pattern="^(enforce|shadow)$",
    )
    attempts: int = define_setting(
        _VARIABLE_PREFIX + "MAX_VERIFY_ATTEMPTS",
        "Maximum rejected logins per key per verification window",
        default=5,
        ge=1,
        le=20,
    )
    attempt_seconds: float = define_setting(
        _VARIABLE_PREFIX + "VERIFY_REJECT_TTL_SECONDS",
        "Length of the verification window",
        default=60,
        gt=0,
        le=300,
    )
    all_attempts: int = define_setting(
        "KETLAB_MAX_UNPROVEN_LOGINS",
        "Maximum failed or pending logins of all unverified keys combined, per verification window",
        default=100,
        ge=1,
    )
    rate_limit: BooleanString = define_setting(
        _VARIABLE_PREFIX + "RATE_LIMIT_ENABLED",
        "Whether to rate-limit each key's requests",
        default="true",
    )
    requests: int = define_setting(
        _VARIABLE_PREFIX + "RATE_LIMIT_MAX_REQUESTS",
        "Maximum requests per key per rate-limit window",
        default=120,
        ge=1,
        le=100_000,
    )
    request_seconds: float = define_setting(
        _VARIABLE_PREFIX + "RATE_LIMIT_WINDOW_SECONDS",
        "Length of the rate-limit window",
        default=60,
        gt=0,
        le=3600,
    )


def _create_unavailable_error() -> HttpError:
    return HttpError(503, "sdk_auth_unavailable", _LOGIN_RETRY_SECONDS)


class DirectSdkMode(IdentityMode):
    """Identifies a caller by the HMAC of their Tianyan key, and verifies the key by logging in."""

    def __init__(self, settings: Settings, transport: HttpTransport) -> None:
        super().__init__(settings, transport)
        mode_settings = load_from_environment(DirectSdkSettings)
        self._mode_settings = mode_settings
        for field, disabling_value in _DISABLING_VALUES.items():
            if getattr(mode_settings, field) == disabling_value:
                variable = mode_settings.get_variable_name(field)
                logger.warning("guard_off", extra={"fields": {"setting": variable}})
        self.journal = open_journal_database(settings.state_dir)
        self._request_limiter = FixedWindowRateLimiter(
            mode_settings.requests, mode_settings.request_seconds
        )
        self._rejected_login_limiter = FixedWindowRateLimiter(
            mode_settings.attempts, mode_settings.attempt_seconds, max_keys=4096
        )
        self._unverified_login_limiter = FixedWindowRateLimiter(
            mode_settings.all_attempts, mode_settings.attempt_seconds
        )
        self._login_retry_limiter = FixedWindowRateLimiter(1, _LOGIN_RETRY_SECONDS)
        self._owners_logging_in: set[str] = set()
        self._verified_accounts: LRUCache[str, Account] = LRUCache(1024)
        # Stored separately, so that a flood of invalid keys cannot evict verified accounts.
        self._unverified_accounts: WeakValueDictionary[str, Account] = WeakValueDictionary()

    @staticmethod
    def generate_secrets() -> dict[str, str]:
        """Return a new fingerprint key."""
        return {DirectSdkSettings.get_variable_name("fingerprint_key"): secrets.token_urlsafe(32)}

    def close(self) -> None:
        """Close the journal database."""
        self.journal.close()

    async def _verify_key(self, owner: str, account: Account) -> None:
        """Obtain an access token for `account` within the login limits, or raise HttpError."""
        if self._rejected_login_limiter.is_exhausted(owner):
            raise HttpError(401, _INVALID_CREDENTIAL_CODE)
        is_unverified = owner not in self._verified_accounts
        if is_unverified and self._login_retry_limiter.is_exhausted(owner):
            raise _create_unavailable_error()
        # Concurrent requests that share one login count as one attempt.
        is_new_attempt = is_unverified and owner not in self._owners_logging_in
        if is_new_attempt:
            self._unverified_login_limiter.acquire_or_raise(GLOBAL_KEY)
            self._owners_logging_in.add(owner)
        try:
            await account.get_token()
        except CloudError as error:
            if error.retryable:
                self._login_retry_limiter.record_usage(owner)
                raise _create_unavailable_error() from None
            self._rejected_login_limiter.record_usage(owner)
            self._verified_accounts.pop(owner, None)
            raise HttpError(401, _INVALID_CREDENTIAL_CODE) from None
        finally:
            if is_new_attempt:
                self._owners_logging_in.remove(owner)
        # A successful login does not count towards the limit.
        self._unverified_login_limiter.record_usage(GLOBAL_KEY, -1 if is_new_attempt else 0)

    async def authenticate_request(self, bearer_token: str | None, request_id: str) -> Caller:
        """Return the caller whose Tianyan key is `bearer_token`, or raise HttpError."""
        if not bearer_token or len(bearer_token) > MAX_KEY_LENGTH or not bearer_token.isprintable():
            raise HttpError(401, _INVALID_CREDENTIAL_CODE)
        mode_settings = self._mode_settings
        fingerprint_key = mode_settings.fingerprint_key.get_secret_value().encode()
        owner = hmac.digest(fingerprint_key, bearer_token.encode(), "sha256").hex()
        log_name = owner[:16]
        if mode_settings.rate_limit == "true":
            self._request_limiter.acquire_or_raise(owner)
        account = self._verified_accounts.get(owner)
        if account is None:
            new_account = Account(self._transport, bearer_token, _KEY_SETUP_HINT)
            account = self._unverified_accounts.setdefault(owner, new_account)
        try:
            if mode_settings.verify == "true":
                await self._verify_key(owner, account)
            self._verified_accounts[owner] = account
        except HttpError as error:
            if mode_settings.enforcement == "enforce":
                raise
            log_fields = {"request_id": request_id, "caller": log_name, "error": error.error_code}
            logger.warning("shadow_refusal", extra={"fields": log_fields})
        return Caller(owner, log_name, account, self.journal, request_id)


MODE = DirectSdkMode
