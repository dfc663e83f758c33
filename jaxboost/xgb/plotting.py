plot_importance = plot_tree = None
