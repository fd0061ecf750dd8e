# The settings that make a config continual. Every method inherits them.
custom_imports = dict(imports='mmcsseg')
runner_type = 'ContinualRunner'
custom_hooks = [dict(type='IncrementalStepHook')]

# For steps of a few dozen images: a high learning rate for the classifier, a low one elsewhere.
later_steps = dict(max_epochs=30, min_iters=100, lr_mult=0.02, classifier_lr='auto')
