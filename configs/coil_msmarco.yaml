# COIL's published MS MARCO recipe (arXiv 2104.07186). Not reproduced here. Add the data's flags.
# For uniCOIL, add --token_dim 1 --token_relu --cls_dim 0 --max_passage_length 192.
model_name_or_path: bert-base-uncased
bm25_weight: 0
token_dim: 32
cls_dim: 768
pooling: first
cls_layer_norm: false
head_init: random
max_query_length: 16
max_passage_length: 128

per_device_train_batch_size: 8
train_group_size: 8
learning_rate: 5e-6
head_learning_rate: 5e-6
warmup_ratio: 0.1
num_train_epochs: 5

logging_steps: 100
eval_steps: 10000
