stages: null
