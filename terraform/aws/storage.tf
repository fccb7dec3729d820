resource "aws_s3_bucket" "repository" {
  bucket_prefix = "${var.name}-"
  force_destroy = var.force_destroy
}

resource "aws_s3_bucket_public_access_block" "repository" {
  bucket                  = aws_s3_bucket.repository.id
  block_public_acls       = true
  block_public_policy     = true
  ignore_public_acls      = true
  restrict_public_buckets = true
}

resource "aws_iam_role" "runner" {
  name_prefix = "${var.name}-runner-"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

resource "aws_iam_role_policy" "repository" {
  role = aws_iam_role.runner.id
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      { Effect = "Allow", Action = ["s3:ListBucket"], Resource = aws_s3_bucket.repository.arn },
      { Effect = "Allow", Action = ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"], Resource = "${aws_s3_bucket.repository.arn}/*" },
    ]
  })
}

resource "aws_iam_instance_profile" "runner" {
  name_prefix = "${var.name}-runner-"
  role        = aws_iam_role.runner.name
}

resource "random_password" "database" {
  length  = 40
  special = false
}

resource "aws_db_subnet_group" "catalog" {
  name_prefix = "${var.name}-"
  subnet_ids  = aws_subnet.database[*].id
}

resource "aws_db_instance" "catalog" {
  identifier_prefix         = "${var.name}-"
  engine                    = "postgres"
  engine_version            = "17"
  instance_class            = var.database_instance_class
  db_name                   = "hotbed"
  username                  = "hotbed"
  password                  = random_password.database.result
  storage_type              = "gp3"
  allocated_storage         = 50
  max_allocated_storage     = 1000
  storage_encrypted         = true
  multi_az                  = true
  backup_retention_period   = 7
  db_subnet_group_name      = aws_db_subnet_group.catalog.name
  vpc_security_group_ids    = [aws_security_group.this["database"].id]
  publicly_accessible       = false
  deletion_protection       = !var.force_destroy
  skip_final_snapshot       = var.force_destroy
  final_snapshot_identifier = "${var.name}-last"
}
