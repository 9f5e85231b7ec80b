_target_: stages.solve.solver.NoSolver
searches: false
