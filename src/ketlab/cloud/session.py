"""One caller's access to Tianyan."""

from ketlab.cloud.journal import Journal
from ketlab.cloud.submission import InFlightSubmissions, Submitter
from ketlab.cloud.tianyan.auth import Account
from ketlab.cloud.tianyan.client import TianyanClient
from ketlab.settings import Settings
from ketlab.storage import Database


class CloudSession:
    """The client, submitter and journal of the caller `owner`."""

    def __init__(
        self,
        settings: Settings,
        in_flight: InFlightSubmissions,
        account: Account,
        journal_database: Database,
        owner: str,
        *,
        is_single_user: bool,
    ) -> None:
        self.transport = account.transport
        self.client = TianyanClient(account)
        self.submitter = Submitter(
            self.client,
            in_flight,
            is_hardware_enabled=settings.hardware_switch == "true",
            is_embedded_sandbox=self.transport.is_embedded,
        )
        # The journal is scoped to its upstream, so that a sandbox entry never answers a live call.
        upstream = "sandbox" if self.transport.is_embedded else settings.upstream_url
        self.journal = Journal(journal_database, owner, upstream, is_single_user=is_single_user)
