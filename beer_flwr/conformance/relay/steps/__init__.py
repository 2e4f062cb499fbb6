"""The steps of the relay cases."""

from beer_flwr.conformance.relay.steps.admin import AdminSteps
from beer_flwr.conformance.relay.steps.log import LogSteps


class RelayScript(LogSteps, AdminSteps):
    """Only the steps named `expect-...`, and whole passages such as `start`, wait."""
