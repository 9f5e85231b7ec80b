_target_: stages.solve.bisection.Bisection
