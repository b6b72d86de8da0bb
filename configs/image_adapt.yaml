# A small, quick backbone that learns your images from a large teacher, in minutes on two CPU
# cores. Add --train_dir, and --labels_file to measure the gain.
init_from: timm/resnet18.a1_in1k
image_size: 64 # raise both sizes if your classes differ in fine detail
teacher: facebook/dinov2-small
teacher_image_size: 112
per_device_train_batch_size: 64
learning_rate: 3e-3
max_steps: 500

max_eval_samples: 128
eval_steps: 250
save_steps: 250
save_total_limit: 1
logging_steps: 50
