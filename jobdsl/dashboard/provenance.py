"""The request for what produced a run's value."""

from jobdsl.api.provenance import compare_with_baseline, describe_provenance
from jobdsl.dashboard.messages import Row, Text, UiContext, UiMessage


class RunProvenance(UiMessage):
    """Get the code and the inputs of `run`, and what changed since its baseline."""

    run: Text

    def handle(self, context: UiContext) -> Row:
        handle = context.session.get_run(self.run, latest=False)
        packages = ", ".join(f"{name} {version}" for name, version in handle.record().packages.items())
        comparison = compare_with_baseline(handle)
        return {
            "fields": describe_provenance(handle) | ({"Packages": [packages]} if packages else {}),
            "comparison": comparison and {"baseline": comparison.baseline.id, "text": comparison.text},
        }
