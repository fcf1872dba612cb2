"""`%gpudash`, and the sampling that feeds it and the JupyterLab extension."""
