_target_: stages.dump.language.LanguageDump
