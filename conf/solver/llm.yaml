_target_: stages.solve.language.LanguageSolver
