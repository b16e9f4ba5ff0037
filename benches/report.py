"""The table of results."""


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def milliseconds(ms: float) -> str:
    return f"{ms:.1f}" if ms >= 1 else f"{ms:.2g}"


def met(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


class Report:
    def __init__(self) -> None:
        self.disagreements = 0

    def compare(
        self, workload: str, ms: float, peer: tuple[str, float], target: float | None, quality: str, agrees: bool
    ) -> None:
        ratio = peer[1] / ms
        verdict = "" if target is None else f"{target:g}x, " + met(ratio >= target)
        outcome = [f"{ratio:.1f}x", verdict] if agrees else ["none: the answers differ", ""]
        self.disagreements += not agrees
        print_row(workload, milliseconds(ms), peer[0], milliseconds(peer[1]), *outcome, quality)


def print_memory(workload: str, ratio: float) -> None:
    verdict = "at most 1.5x, " + met(ratio <= 1.5)
    print_row(f"peak memory, {workload}", "", "decoded input", "", f"{ratio:.2f}x", verdict, "")
