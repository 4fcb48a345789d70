"""The deadline and the named settings of an execution context."""

from typing import get_args

import pytest

from ketlab.errors import DeadlineExceededError
from ketlab.identity.keys import TenantSettings
from ketlab.identity.modes.direct_sdk import DirectSdkSettings
from ketlab.settings import SettingName, Settings


def test_with_timeout_changes_only_the_copy(context):
    expired = context.with_timeout(-1)
    with pytest.raises(DeadlineExceededError, match="KETLAB_MAX_SECONDS"):
        expired.check_deadline()
    context.check_deadline()
    expired.add_warning("shared")
    assert context.warnings == ["shared"]


def test_extend_deadline_revives_an_expired_context(context):
    expired = context.with_timeout(-1)
    expired.extend_deadline(1000)
    assert 900 < expired.remaining_seconds <= 999


def test_every_setting_name_is_a_field():
    groups = (Settings, TenantSettings, DirectSdkSettings)
    fields = {name for group in groups for name in group.model_fields}
    assert set(get_args(SettingName)) <= fields
