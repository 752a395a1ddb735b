"""Who answers: language models, baselines and the token engine that they run on."""
