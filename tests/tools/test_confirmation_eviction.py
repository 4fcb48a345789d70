"""One caller's pending hardware confirmations do not evict another's."""

from types import SimpleNamespace

from ketlab.tools.framework.confirmation import ElicitationRequired, HardwareConfirmations


def test_pending_confirmations_are_evicted_per_owner():
    confirmations = HardwareConfirmations()

    def request_confirmation(owner, state=None):
        context = SimpleNamespace(request_state=state, input_responses={"confirm": "yes"})
        try:
            return confirmations._get_stateless_answer(context, "?", owner, "circuits", 0.0)
        except ElicitationRequired as elicitation:
            return elicitation.result.request_state

    request_state = request_confirmation("light")
    for _ in range(2000):
        request_confirmation("heavy")
    assert request_confirmation("light", request_state) == "yes"
