"""Methods that need no pretrained model: linear models and boosted trees."""
