# COIL on two CPU cores, for up to a few thousand judged queries. Add the data's flags.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
bm25_weight: 20
max_query_length: 64
max_passage_length: 256

# Each query brings one hard negative, and meets the other 30 passages of its batch as well.
per_device_train_batch_size: 16
train_group_size: 2
negative_depth: 20
num_train_epochs: 2
learning_rate: 2e-5
head_learning_rate: 1e-3
dropout: 0 # attention dropout is slow on a CPU

max_eval_samples: 100
eval_depth: 10
per_device_eval_batch_size: 32
