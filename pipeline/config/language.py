"""The tuned constants of experiment=llm. They are not config keys."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LanguageTuning:
    """Numbers that were chosen by experiment. Samples are counted in tokens."""

    # Samples.
    usual_length: int = 128  # A sample has this many tokens where the model leaves a choice.
    most_tokens: int = 2**15  # A run takes this many tokens, unless `data.count` is set.
    least_tokens: int = 2**10  # Fewer calibration tokens than this earn a note.
    scored_positions: int = 32  # A sample's last quarter is scored, and at least this many tokens.
    held_bytes: int = 3 * 2**27  # Activations past this many bytes at a cut go to disk.

    # Rescaling.
    rescale_tokens: int = 2**11  # The inputs' statistics come from this many tokens.
    exponents: tuple[float, ...] = (0.25, 0.5, 0.75)  # Factors are these powers of a balance.
    most_factor: float = 32.0  # No column is scaled by more than this.
    rescale_gain: float = 0.95  # Rescaling must leave under this share of a layer's error.
    judged_rows: int = 256  # A matrix's error is estimated on this many of its rows.

    # Sensitivity.
    survey_tokens: int = 2**11  # Trial roundings get their covariances from this many tokens.
    trial_tokens: int = 256  # Each trial runs on this many tokens.
    trial_share: float = 1 / 3  # This share of them is scored.

    # Rounding.
    early_tokens: int = 2**12  # Shared weights get their covariances from this many tokens.
    decoded_share: float = 0.5  # Layers that only decoding has see this share of the tokens.
    batch_rows: int = 1024  # Covariances are summed in products of this many rows.
    batch_groups: int = 8  # The products are summed in this many groups, side by side.
    slice_weights: int = 2**19  # A thread rounds about this many weights at a time.
    rounding_damping: float = 2.5  # GPTQ is damped by this times the inputs per row.
    absorb_damping: float = 4.0  # Absorbing earlier errors gets this.
    table_damping: float = 0.1  # A lookup counts as this share of the variance in each input.

    # The solver.
    default_bits: float = 5.5  # Without a goal or a budget, a weight gets this many bits.
    mip_gap: float = 0.002  # The integer program stops within this share of the optimum.
    unspent: float = 0.001  # It is solved again if more than this share of the budget is left.
    goal_tries: int = 4  # At most this many choices are rounded for a goal.
    goal_aim: float = 0.95  # Each is to reach this share of the goal.
    goal_slack: float = 0.8  # One that stays under this share of the goal is tried smaller.
    slow_price: float = 0.01  # Float arithmetic counts as this share more bytes, to break ties.


LANGUAGE = LanguageTuning()
