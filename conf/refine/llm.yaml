_target_: stages.language.refine.LanguageRefine
