# AWS is mocked, and the steps over SSH are left out.

mock_provider "aws" {
  mock_data "aws_availability_zones" {
    defaults = { names = ["eu-west-1a", "eu-west-1b", "eu-west-1c"] }
  }
  mock_data "aws_region" {
    defaults = { region = "eu-west-1" }
  }
  mock_resource "aws_acm_certificate" {
    defaults = {
      arn = "arn:aws:acm:eu-west-1:123456789012:certificate/test"
      domain_validation_options = [{
        domain_name = "*.example.com", resource_record_name = "_a.example.com", resource_record_type = "CNAME", resource_record_value = "_b"
      }]
    }
  }
  mock_resource "aws_lb" {
    defaults = { arn = "arn:aws:elasticloadbalancing:eu-west-1:123456789012:loadbalancer/app/test/1" }
  }
  mock_resource "aws_lb_target_group" {
    defaults = { arn = "arn:aws:elasticloadbalancing:eu-west-1:123456789012:targetgroup/test/1" }
  }
  mock_resource "aws_s3_bucket" {
    defaults = { arn = "arn:aws:s3:::test" }
  }
  mock_resource "aws_instance" {
    defaults = { private_ip = "10.72.0.9", public_ip = "192.0.2.9" }
  }
}

override_module {
  target  = module.cluster
  outputs = { sdk_variables = {}, exports = "", console_url = "", metrics_targets = [], secret_key = "" }
}

variables {
  domain         = "example.com"
  zone_id        = "Z1"
  runners        = [{ name = "a" }, { name = "b", instance_type = "c7i.metal-24xl", zone = 1 }]
  ssh_cidrs      = ["192.0.2.0/24"]
  ssh_public_key = "ssh-ed25519 AAAA"
  package        = "versions.tf"
}

run "the_cluster_is_closed_and_keeps_its_data" {
  assert {
    condition     = keys(aws_instance.host) == ["front-0", "front-1", "runner-a", "runner-b"]
    error_message = "Each runner is one instance, beside the two in front."
  }
  assert {
    condition     = [for name in keys(local.fronts) : aws_subnet.public[local.hosts[name].zone].availability_zone] == ["eu-west-1a", "eu-west-1b"]
    error_message = "The edges and pool managers must be in two zones."
  }
  assert {
    condition     = [for rule in aws_vpc_security_group_ingress_rule.outer : rule.from_port if rule.cidr_ipv4 == "0.0.0.0/0"] == [443]
    error_message = "Only the load balancer may be open to all."
  }
  assert {
    condition     = alltrue([for host in aws_instance.host : host.metadata_options[0].http_tokens == "required" && host.root_block_device[0].encrypted])
    error_message = "Hosts need IMDSv2 and encrypted disks."
  }
  assert {
    condition     = alltrue([for statement in jsondecode(aws_iam_role_policy.repository.policy).Statement : startswith(statement.Resource, "arn:aws:s3:::test")])
    error_message = "A runner's role may reach nothing but the bucket."
  }
  assert {
    condition     = aws_db_instance.catalog.multi_az && aws_db_instance.catalog.deletion_protection && !aws_s3_bucket.repository.force_destroy
    error_message = "The catalog needs a standby, and no data may be deleted unasked."
  }
  assert {
    condition     = aws_route53_record.wildcard.name == "*.example.com" && aws_lb_listener.https.certificate_arn == aws_acm_certificate.wildcard.arn
    error_message = "The wildcard name must lead to a listener with its certificate."
  }
}

run "a_runner_is_one_more_entry" {
  variables {
    runners = [{ name = "new" }, { name = "b", instance_type = "c7i.metal-24xl", zone = 1 }, { name = "a" }]
  }
  assert {
    condition     = length(aws_instance.host) == 5 && aws_instance.host["runner-b"].instance_type == "c7i.metal-24xl"
    error_message = "A host is known by its name, and not by its place in the list."
  }
}

run "an_instance_with_no_kvm_for_x86_is_refused" {
  command = plan
  variables {
    runners = [{ name = "a", instance_type = "m7g.metal" }]
  }
  expect_failures = [var.runners]
}
