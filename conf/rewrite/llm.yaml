_target_: stages.language.rewrite.LanguageRewrites
