"""Real-bogus classification: features, training and prediction.

Prediction does not import scikit-learn.
"""
