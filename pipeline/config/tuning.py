"""The tuned constants of refinement, weight rounding and the solvers. They are not config keys."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """Numbers that were chosen by experiment.

    All work is counted in multiply-accumulates, so that what a run tries depends on no clock.
    """

    # The unit of work, and probes that measure one change to a model.
    element_work: int = 16  # Writing one tensor element counts as this much work.
    operator_work: int = 20_000  # Running one operator adds this much work.
    piece_work: int = 4_000_000  # Running one piece of a graph adds this much work.
    build_work: int = 20_000_000  # Building one operator counts as this much work.
    probe_bytes: int = 2**26  # A probe keeps at most this many bytes of float values.
    probe_samples: int = 64  # A probe uses at most this many samples; more hardly help.

    # Accepting a step of the refinement.
    min_range_samples: int = 8  # Equalization and range rules need this many samples.
    acceptance_samples: int = 64  # A step is scored on at most this many samples.
    min_acceptance_samples: int = 8  # It is scored on at least this many, whatever their work.
    acceptance_draws: int = 4  # A step is scored on at most this many draws of the noise.
    output_draws: int = 8  # The noise after the last layers, which is cheap to run, gets these.
    acceptance_work: float = 6e9  # The draws for one score may take this much work.
    clear_verdict: float = 0.15  # One draw settles a step whose error is off by this logarithm.
    jitter_divisor: int = 200  # Each draw grows the scales by one part in this many.
    clear_gain: float = 0.92  # A costly step must leave under this share of the error.
    max_wide_elements: float = 0.12  # Widened operators may make this share of all elements.
    variance_span: int = 1000  # Variances this many times under the largest are padding.
    scaled_square_step: float = 0.25  # Past this step, a norm scales its rows before it squares.
    float_square_step: int = 4  # Squares go float if a 16-bit step is this many small ones.

    # Equalization.
    extreme_weight: float = 0.4  # A channel's extreme has this weight, its usual reach the rest.
    rare_channel_doubt: float = 30.0  # A channel that one sample woke may reach this much further.
    range_norm: int = 5  # A range is this p-norm over channels: clipping smooths the maximum.
    channel_spread: int = 25  # A channel's range over this is the input that weight noise scales.
    equalize_rounds: int = 24  # The factors get this many updates, each at most twofold.
    relu6_clearance: float = 1.5  # A scaled channel stays this many times under RELU6's 6.
    gate_gain: float = 0.1  # Noise in a gate, which saturates, counts for this share.
    crowded_share: float = 0.4  # A gate pays if a typical channel has this share of the range.
    excite_quantile: float = 0.1  # In squeeze-and-excite, this channel quantile is typical.
    smoothed_quantile: float = 0.9  # Smoothing shrinks only the channels above this quantile.
    gate_growth: float = 0.08  # Gates may add this share to the file's size.
    min_gate_bytes: int = 4096  # Gates may add this many bytes even to a tiny model.
    gate_samples: int = 4  # Gates are ranked on this many samples.
    gate_work: float = 8e10  # Ranking the gates may take this much work.

    # Activation ranges.
    mask_ratio: int = 20  # Values that span this many times their useful range hold a mask.
    logit_gap: int = 9  # Ranges reach this many logits past a tie: 6 for 8 bits, 3 to spare.
    logit_samples: int = 48  # With fewer samples, which may hold no tie, that reach grows.
    bins: int = 1024  # A histogram has this many bins, four to a step of an 8-bit grid.
    histogram_elements: int = 2**13  # A sample adds up to this many elements of a tensor.
    histogram_values: int = 2**25  # It adds more while all together stay under this many.
    histogram_samples: int = 96  # A histogram counts at most this many samples.
    min_histogram_samples: int = 16  # It counts at least this many, whatever their work.
    histogram_work: float = 1.5e10  # Counting the histograms aims at this much work.
    samples_per_peak: int = 8  # The top peak in this many predicts peaks yet unseen.
    unseen_weight: float = 0.1  # An unseen peak has this weight, as squared error overrates it.
    clipping_work: float = 8e10  # Probing for ranges may take this much work.
    min_clipping_samples: int = 3  # Probing for ranges uses at least this many samples.
    clipping_trial: int = 2  # Clipping is tried where its error is this many times rounding's.
    clipping_prior: float = 0.3  # This share of the median harm of clipping is added to each.
    clipping_caution: int = 2  # The harm is multiplied by this, as few samples miss rare cases.
    minor_noise: float = 0.15  # A group under this share of the mean noise gets a wider range.
    max_range_growth: float = 1.5  # Such a group's range grows by at most this factor.

    # Calibrated rounding of weights.
    held_bytes: int = 96 * 2**20  # Activations are held if they take at most this many bytes.
    held_percentile: int = 60  # The sample count lets this percentage of cuts be held.
    min_round_samples: int = 8  # Rounding uses at least this many samples, whatever their size.
    max_round_samples: int = 128  # Rounding uses at most this many samples.
    int8_round_work: float = 1e11  # At 8 bits, one pass over the samples aims at this much work.
    max_replays: int = 4  # After this many reruns, activations are held whatever their size.
    patch_draws: int = 8  # Samples take turns with this many draws of patch positions.
    patches_per_input: int = 24  # An operator gets this many patches for each input.
    min_patches: int = 4096  # An operator gets at least this many patches, memory allowing.
    patch_elements: int = 2**23  # The patches in memory hold about this many elements.
    max_depth: int = 4608  # GPTQ takes this many inputs (3x3x512); more would need gigabytes.
    max_int8_depth: int = 1280  # It takes this many for 8-bit weights, which saves time.
    rounding_damping: float = 0.2  # GPTQ is damped by this times the inputs per patch.
    absorb_damping: float = 2.0  # Absorbing earlier errors overfits sooner, so it gets this.
    min_damping: float = 0.002  # This share of damping remains with any number of patches.
    damping_blend: float = 0.2  # Damping adds this share of the mean variance to each input's.
    idle_damping: float = 1e-3  # A constant input gets this share of the mean variance.
    gptq_block: int = 32  # The errors of this many inputs spread in one matrix product.
    searched_weights: int = 2**19  # The search for a range rounds this many weights in all.
    max_weight_ranges: int = 16  # That search tries at most this many ranges.
    int4_clip: float = 0.55  # The tightest 4-bit range is this share of the weights' span.
    int8_clip: float = 0.9  # The tightest 8-bit range is this share of the weights' span.
    short_row_stretch: float = 1.1  # Short rows try ranges up to this many times their span.

    # Solvers.
    goal_margin: float = 0.5  # Held-back samples must clear a goal by this many standard errors.
    pooled_margin: float = 0.02  # Where all samples judge a mean error, that is at most this share.
    fewest_samples: int = 10  # Holding some back, and confirming a goal, take this many samples.
    unseen_noise: float = 10.0  # New data is taken to add this share of noise, over their number.
    side_samples: int = 16  # Bisection chooses its side on this many samples.
    extra_cut_work: float = 2e10  # Bisection tries one more cut if that takes less work.
    noise_work: float = 6e10  # Measuring the noise terms aims at this much work.
    compiled_noise_work: float = 3e11  # It gets this where each choice costs a compilation.
    noise_batch_work: float = 1.2e12  # Past this much work, neighbours are measured together.
    min_noise_samples: int = 3  # Noise terms are measured on at least this many samples.
    max_inner_runs: int = 16  # Branches and loops are measured in this many runs of the model.
    min_proxy_share: float = 0.25  # At least this share of the noise arises before the proxies.
    size_price: float = 1.0  # One percent of the weights' bytes counts as this many of the time.
    int4_size_price: float = 30.0  # It counts this much where the user asks for 4-bit weights.
    least_saving: float = 0.03  # The default mode stays unless another saves this share of cost.
    least_microseconds: float = 2.0  # It also stays unless another saves this much time.
    dynamic_share: float = 0.85  # A dynamic-range mode is tried under this share of float's time.
    exact_variables: int = 40  # A program with at most this many binaries is solved exactly.
    mip_gap: float = 0.03  # A larger one stops within this share of the optimum.
    mip_nodes: int = 50  # It also stops after this many nodes; a time limit would not repeat.
    steps_per_halving: int = 8  # This many steps of the limit halve the avoidable noise.
    last_step: int = 160  # The limit at this step avoids all the noise that it can.
    budget_tries: int = 6  # A choice over its budget is solved at most this many times.
    budget_backoff: float = 1.5  # Each try multiplies the cut in the budget by this.
    cost_variation: float = 0.6  # A variant scales each cost by a log-normal with this sigma.
    survey_steps: tuple[int, ...] = (0, 6, 14, 26, 44, 72)  # A search scores these for its front.
    survey_work: float = 3e9  # It does so only if scoring one takes less work than this.
    hopeless_db: float = 4.0  # Else it skips those that are predicted this far under the goal.
    ends_work: float = 5e9  # Ends that only hooks want are scored with this much work.
    min_ends_samples: int = 8  # They are scored on at least this many samples.
    cheaper_steps: int = 14  # Cheaper choices are sought this many steps under a passing one.
    cheaper_share: float = 0.95  # A choice is tried under this share of the best's added cost.
    max_trials: int = 64  # At most this many cheaper choices are tried.
    trial_work: float = 6e11  # Trying them may take this much work.
    held_back_work: float = 6e10  # With held-back samples, trying them may take this much work.
    max_looks: int = 12  # At most this many see the held-back samples, which wear with use.
    min_trials: int = 6  # With held-back samples, fewer trials than this are skipped.


TUNING = Tuning()
