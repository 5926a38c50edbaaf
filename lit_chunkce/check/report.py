"""What ``check_module`` returns."""

import math
import textwrap
from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    """One run of the module against plain PyTorch. The errors are relative, and the gradients' is the largest."""

    name: str
    loss_error: float
    gradient_error: float
    worst_parameter: str | None
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.loss_error <= self.tolerance and self.gradient_error <= self.tolerance


@dataclass(frozen=True, repr=False)
class CheckReport:
    """What ``check_module`` found. It prints as a table.

    Attributes:
        passed: Everything in use was compared, and agrees.
        loss_error: The loss's relative error. NaN if nothing could be compared.
        gradient_error: The largest relative error of any parameter's gradient.
        worst_parameter: The name of that parameter.
        feature: What causes a difference, if any: "document_isolation", "chunk_backbone", "share_prefixes" or
            "chunk_head".
        unchecked: What could not be compared, each with the reason.
        notes: What was compared, and how the batch was cut.
        comparisons: The table's rows. The first is the one that the errors above describe.
    """

    comparisons: tuple[Comparison, ...]
    feature: str | None
    unchecked: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return bool(self.comparisons) and self.feature is None and not self.unchecked

    @property
    def loss_error(self) -> float:
        return self.comparisons[0].loss_error if self.comparisons else math.nan

    @property
    def gradient_error(self) -> float:
        return self.comparisons[0].gradient_error if self.comparisons else math.nan

    @property
    def worst_parameter(self) -> str | None:
        return self.comparisons[0].worst_parameter if self.comparisons else None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        if self.feature is not None:
            lines = [f"FAILED: {self.feature} changes the result."]
        else:
            lines = ["PASSED: the loss and all gradients are plain PyTorch's." if self.passed else "INCOMPLETE."]
        width = max((len(row.name) for row in self.comparisons), default=0)
        if self.comparisons:
            lines += ["", f"{'':{width}}  loss error  gradient error  tolerance  result   worst parameter"]
        lines += [
            f"{row.name:{width}}  {row.loss_error:10.1e}  {row.gradient_error:14.1e}  {row.tolerance:9.0e}  "
            f"{'agrees' if row.passed else 'differs':7}  {row.worst_parameter}"
            for row in self.comparisons
        ]
        remarks = [*(f"Not compared: {reason}" for reason in self.unchecked), *self.notes]
        return "\n".join([*lines, "", *(textwrap.fill(remark, 110, subsequent_indent="  ") for remark in remarks)])
