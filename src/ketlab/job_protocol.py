"""Values that the cloud client, the estimator's manifests and the sandbox must agree on."""

import re

QUERY_ID = re.compile(r"[0-9]{1,128}")
SANDBOX_HEADER = "x-ketlab-sandbox"  # on every response of the sandbox, which identifies it

# The outcome of one job's submission. Journals and manifests store these values.
SUBMITTED = "submitted"
REJECTED = "rejected"
UNKNOWN = "unknown"
NOT_SUBMITTED = "not_submitted"
