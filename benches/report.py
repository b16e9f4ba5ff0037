"""The table of results."""


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


class Report:
    def __init__(self) -> None:
        self.disagreements = 0

    def compare(
        self, workload: str, ms: float, peer: tuple[str, float], target: float | None, quality: str, agrees: bool
    ) -> None:
        ratio = peer[1] / ms
        verdict = "" if target is None else f"{target:g}x, " + ("met" if ratio >= target else "**missed**")
        outcome = [f"{ratio:.1f}x", verdict] if agrees else ["none: the answers differ", ""]
        self.disagreements += not agrees
        print_row(workload, f"{ms:.1f}", peer[0], f"{peer[1]:.1f}", *outcome, quality)


def print_memory(workload: str, ratio: float) -> None:
    verdict = "at most 1.5x, " + ("met" if ratio <= 1.5 else "**missed**")
    print_row(f"peak memory, {workload}", "", "decoded input", "", f"{ratio:.2f}x", verdict, "")
