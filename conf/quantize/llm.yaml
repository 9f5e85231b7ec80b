_target_: stages.language.quantize.LanguageQuantize
