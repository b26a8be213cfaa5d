"""Jobs as an editable TOML file for version control. docs/jobs-as-a-file.md specifies the format.

`export` writes the file, and `apply` synchronizes a home with it. `bodies` and `toml_values` convert in both
directions.
"""

from jobdsl.api.jobfile.apply import JobChange, apply_jobs
from jobdsl.api.jobfile.export import Exported, export_jobs

__all__ = ["Exported", "JobChange", "apply_jobs", "export_jobs"]
