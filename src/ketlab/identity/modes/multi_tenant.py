"""The `multi_tenant` mode: each tenant has an API key and a Tianyan key stored encrypted."""

import logging
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from anyio.to_thread import run_sync
from cachetools import LRUCache

from ketlab.cloud.tianyan.auth import Account
from ketlab.cloud.tianyan.transport import HttpTransport
from ketlab.identity.caller import Caller, HttpError, IdentityMode
from ketlab.identity.keys import DecryptionError, TenantSettings, generate_tenant_secrets
from ketlab.identity.rate_limit import GLOBAL_KEY, FixedWindowRateLimiter
from ketlab.identity.tenants import TenantStore
from ketlab.settings import Settings, load_from_environment

logger = logging.getLogger("ketlab")
_KEY_SETUP_HINT = (
    "Bind the connection key from your Tianyan console with `ketlab client configure`."
)
_NOT_CONFIGURED_ERROR = ("SDK_CREDENTIAL_NOT_CONFIGURED", "No Tianyan key is bound to your tenant.")
_DECRYPTION_FAILED_ERROR = (
    "SDK_AUTH_FAILED",
    "The server cannot decrypt your Tianyan key. Tell its operator, or bind the key again.",
)
_WINDOW_SECONDS = 60
_MAX_AUDITED_FAILURES_PER_WINDOW = 60  # any unauthenticated client can cause a failure
_AUDIT_OUTCOME_BY_SUBMISSION_OUTCOME = {"submitted": "success", "unknown": "unknown"}


@dataclass(frozen=True)
class _TenantCredentialBinding:
    store: TenantStore
    tenant_id: str
    request_id: str

    def get_status(self) -> dict[str, Any]:
        return self.store.get_credential_status(self.tenant_id)

    def set_credential(self, open_id: str | None) -> dict[str, Any]:
        return self.store.set_credential(self.tenant_id, open_id, self.request_id)


class MultiTenantMode(IdentityMode):
    """Authenticates each request's API key against the tenant store."""

    def __init__(self, settings: Settings, transport: HttpTransport) -> None:
        super().__init__(settings, transport)
        mode_settings = load_from_environment(TenantSettings)
        self._store = TenantStore.from_settings(mode_settings)
        self.journal = self._store.database
        self._request_limiter = FixedWindowRateLimiter(
            mode_settings.requests_a_minute, _WINDOW_SECONDS
        )
        self._success_audit_limiter = FixedWindowRateLimiter(1, _WINDOW_SECONDS)
        self._failure_audit_limiter = FixedWindowRateLimiter(
            _MAX_AUDITED_FAILURES_PER_WINDOW, _WINDOW_SECONDS
        )
        self._audit_executor = ThreadPoolExecutor(1)  # so that a rejection never waits on the disk
        # Maps a tenant id to (credential version, account). A new credential gets a new Account,
        # so a token obtained with the old Tianyan key is never reused.
        self._accounts: LRUCache[str, tuple[object, Account]] = LRUCache(1024)

    @staticmethod
    def generate_secrets() -> dict[str, str]:
        """Return a new pepper and the first encryption key."""
        return generate_tenant_secrets(key_version=1)

    def close(self) -> None:
        """Cancel the queued audit writes, and close the tenant database."""
        self._audit_executor.shutdown(cancel_futures=True)
        self._store.database.close()

    def _record_audit_event(self, event_type: str, outcome: str, **subject_ids: str | None) -> None:
        """Audit a completed action. A write error is only logged: it must not undo the action."""
        try:
            self._store.record_audit_event(event_type, outcome, **subject_ids)
        except sqlite3.Error:
            logger.error("audit_failed", extra={"fields": {"audit_event": event_type}})

    def _create_account(self, key_record: sqlite3.Row) -> Account:
        if key_record["ciphertext"] is None:
            return Account(
                self._transport, None, _KEY_SETUP_HINT, missing_key_error=_NOT_CONFIGURED_ERROR
            )
        record_failure = partial(
            self._record_audit_event,
            "sdk_auth_failed",
            "failure",
            tenant_id=key_record["tenant_id"],
        )
        with suppress(DecryptionError):
            open_id = self._store.keyring.decrypt_credential(key_record)
            return Account(
                self._transport, open_id, _KEY_SETUP_HINT, on_key_rejected=record_failure
            )
        self._audit_executor.submit(record_failure)
        return Account(
            self._transport, None, _KEY_SETUP_HINT, missing_key_error=_DECRYPTION_FAILED_ERROR
        )

    def _get_account(self, key_record: sqlite3.Row) -> Account:
        """Return the tenant's cached account, or a new one if the stored credential has changed."""
        tenant_id = key_record["tenant_id"]
        credential_version = (key_record["credential_revision"], key_record["nonce"])
        cached_version, account = self._accounts.get(tenant_id, (None, None))
        if account is None or cached_version != credential_version:
            account = self._create_account(key_record)
            self._accounts[tenant_id] = (credential_version, account)
        return account

    async def _authenticate_api_key(self, api_key: str | None, request_id: str) -> sqlite3.Row:
        """Return the record of `api_key`, or raise HttpError if it is invalid or rate-limited."""
        # This indexed read never waits for a writer, so it costs less than a switch to a thread.
        key_record = self._store.find_key_record(api_key or "")
        if key_record is None or not key_record["live"]:
            if self._failure_audit_limiter.try_acquire(GLOBAL_KEY):
                self._audit_executor.submit(
                    self._record_audit_event,
                    "mcp_auth_failed",
                    "denied",
                    tenant_id=key_record["tenant_id"] if key_record else None,
                    key_id=key_record["id"] if key_record else None,
                    request_id=request_id,
                )
            raise HttpError(401, "invalid_mcp_api_key")
        self._request_limiter.acquire_or_raise(key_record["tenant_id"])
        if not self._success_audit_limiter.is_exhausted(key_record["id"]):
            await run_sync(self._store.record_key_use, key_record, request_id)
            self._success_audit_limiter.record_usage(key_record["id"])
        return key_record

    async def authenticate_request(self, bearer_token: str | None, request_id: str) -> Caller:
        """Return the tenant whose API key is `bearer_token`, or raise HttpError."""
        try:
            key_record = await self._authenticate_api_key(bearer_token, request_id)
        except sqlite3.Error:
            raise HttpError(503, "tenant_store_unavailable", retry_after_seconds=5) from None
        tenant_id = key_record["tenant_id"]

        def record_submission(outcome: str) -> None:
            audit_outcome = _AUDIT_OUTCOME_BY_SUBMISSION_OUTCOME.get(outcome, "failure")
            self._record_audit_event(
                "experiment_submitted", audit_outcome, tenant_id=tenant_id, request_id=request_id
            )

        return Caller(
            owner=tenant_id,
            log_name=tenant_id,
            account=self._get_account(key_record),
            journal=self.journal,
            request_id=request_id,
            binding=_TenantCredentialBinding(self._store, tenant_id, request_id),
            record_submission=record_submission,
        )


MODE = MultiTenantMode
