"""The columns of a row in the study's results."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Run:
    """The settings that determine a result. A results file may omit the columns that have a default."""

    data: str
    tuning: str
    arm: str
    shots: int
    seed: int
    model: str
    size: int
    epochs: int  # 0 if fixed_steps is set
    batch_size: int
    optimizer: str
    lr: float
    precision: str
    recipe: str = "standard"
    classes: int = 0  # 0 selects all classes
    options: str = ""  # the arm's options, as `name=value; name=value`
    fixed_steps: int = 0  # the value of --steps
    unlabelled: str = ""  # the name of the --unlabelled directory, if the arm uses it


@dataclass(frozen=True)
class Result:
    accuracy: float  # percent
    loss: float
    seconds: float  # the training loop and any labelling, without the preparation of cached batches
    steps: int


RUN_COLUMNS = [field.name for field in fields(Run)]
RESULT_COLUMNS = [field.name for field in fields(Result)]
# Two runs are a pair if they differ only in ARM_COLUMNS.
ARM_COLUMNS = ["arm", "options", "unlabelled"]
PAIR_COLUMNS = [name for name in RUN_COLUMNS if name not in ARM_COLUMNS]
