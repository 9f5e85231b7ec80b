_target_: stages.load.tokens.LanguageData
