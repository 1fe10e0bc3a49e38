"""Sound generative models and autoencoders. The labels are model-labelled."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.cases.records import FIRST_SET, SECOND_SET, SoundTraining
from testbed import parts

leaky = partial(nn.LeakyReLU, 0.2)


def gan_generator():
    """The generator of a GAN that learns a ring; one fake batch serves both updates."""
    generator, judge = parts.mlp(8, 64, 64, 2), parts.mlp(2, 64, 64, 1, activation=leaky)
    optimizer = torch.optim.Adam(generator.parameters(), lr=5e-4, betas=(0.5, 0.999))
    judging = torch.optim.Adam(judge.parameters(), lr=2e-3, betas=(0.5, 0.999))

    def train():
        for _ in range(1000):
            fake = generator(torch.randn(128, 8))
            real_loss = parts.logistic(judge(parts.ring(128)), 1)
            parts.descend(judging, real_loss + parts.logistic(judge(fake.detach()), 0))
            parts.descend(optimizer, parts.logistic(judge(fake), 1))
        with torch.no_grad():
            return parts.mismatch(generator(torch.randn(1000, 8)), parts.ring(1000)) < 0.08

    return generator, optimizer, train


def dcgan_discriminator():
    """The discriminator of a DCGAN on digits, with one backward pass for reals, one for fakes."""
    data = parts.digits(images=True).map(lambda x: 2 * x - 1)
    generator = nn.Sequential(
        *(nn.ConvTranspose2d(16, 32, 2, bias=False), nn.BatchNorm2d(32), nn.ReLU(True)),
        *(nn.ConvTranspose2d(32, 16, 4, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(True)),
        *(nn.ConvTranspose2d(16, 1, 4, 2, 1, bias=False), nn.Tanh()),
    )
    judge = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1, bias=False), leaky(inplace=True)),
        *(nn.Conv2d(16, 32, 4, 2, 1, bias=False), nn.BatchNorm2d(32), leaky(inplace=True)),
        *(nn.Conv2d(32, 1, 2, bias=False), nn.Sigmoid(), nn.Flatten(0)),
    )
    optimizer = torch.optim.Adam(judge.parameters(), lr=1e-3, betas=(0.5, 0.999))
    generating = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    ones, zeros = torch.ones(32), torch.zeros(32)

    def train():
        for real, _ in data.batches(1400, 32):
            judge.zero_grad()
            F.binary_cross_entropy(judge(real), ones).backward()
            fake = generator(torch.randn(32, 16, 1, 1))
            F.binary_cross_entropy(judge(fake.detach()), zeros).backward()
            optimizer.step()
            parts.descend(generating, F.binary_cross_entropy(judge(fake), ones))
        with torch.no_grad():
            return parts.mismatch(generator(torch.randn(360, 16, 1, 1)), data.x_val) < 3.4

    return judge, optimizer, train


def wgan_with_gradient_penalty():
    """Both halves of a WGAN-GP in one module, with three critic steps to each generator step."""
    generator, critic = parts.mlp(4, 64, 64, 2), parts.mlp(2, 64, 64, 1)
    model = nn.ModuleDict({"generator": generator, "critic": critic})
    optimizer = torch.optim.Adam(generator.parameters(), lr=5e-4, betas=(0.5, 0.9))
    criticising = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.9))

    def train():
        for _ in range(1000):
            for _ in range(3):
                real, fake = parts.moons(96), generator(torch.randn(96, 4)).detach()
                between = real.lerp(fake, torch.rand(96, 1)).requires_grad_()
                slope = parts.derivative(critic(between), between).norm(dim=1)
                gap = critic(fake).mean() - critic(real).mean()
                parts.descend(criticising, gap + 0.1 * (slope - 1).square().mean())
            parts.descend(optimizer, -critic(generator(torch.randn(96, 4))).mean())
        with torch.no_grad():
            return parts.mismatch(generator(torch.randn(1000, 4)), parts.moons(1000)) < 0.1

    return model, optimizer, train


def vae():
    """A VAE with a sigmoid output, whose two losses are summed over the batch."""

    class VAE(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1, self.fc3, self.fc4 = nn.Linear(64, 128), nn.Linear(8, 128), nn.Linear(128, 64)
            self.mean, self.log_var = nn.Linear(128, 8), nn.Linear(128, 8)

        def forward(self, x):
            hidden = F.relu(self.fc1(x))
            mean, log_var = self.mean(hidden), self.log_var(hidden)
            z = mean + torch.randn_like(mean) * (log_var / 2).exp()
            return torch.sigmoid(self.fc4(F.relu(self.fc3(z)))), mean, log_var

    model, data = VAE(), parts.digits().map(torch.round)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def loss(x):
        rebuilt, mean, log_var = model(x)
        divergence = 0.5 * (mean.square() + log_var.exp() - 1 - log_var).sum()
        return F.binary_cross_entropy(rebuilt, x, reduction="sum") + divergence

    def train():
        for x, _ in data.batches(900):
            parts.descend(optimizer, loss(x))
        with parts.evaluating(model):  # independent pixels cost 25 nats an image
            return loss(data.x_val).item() / len(data.x_val) < 22

    return model, optimizer, train


def ddpm():
    """A diffusion model predicts the noise on two moons; its loss has a high floor."""
    model, levels = parts.mlp(2 + 8, 96, 96, 96, 2, activation=nn.SiLU), 40
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    betas = torch.linspace(0.02, 0.5, levels) ** 2
    kept = (1 - betas).cumprod(0)[:, None]
    phases = torch.linspace(0, 1, levels)[:, None] * torch.tensor([1.0, 3.0, 9.0, 27.0])
    clock = torch.cat([phases.sin(), phases.cos()], 1)

    def train():
        for _ in range(3500):
            t, noise = torch.randint(levels, (128,)), torch.randn(128, 2)
            noisy = kept[t].sqrt() * parts.moons(128) + (1 - kept[t]).sqrt() * noise
            parts.descend(optimizer, F.mse_loss(model(torch.cat([noisy, clock[t]], 1)), noise))
        x = torch.randn(1000, 2)
        with torch.no_grad():
            for t in reversed(range(levels)):
                noise = model(torch.cat([x, clock[t].expand(1000, -1)], 1))
                x = (x - betas[t] * noise / (1 - kept[t]).sqrt()) / (1 - betas[t]).sqrt()
                x += (t > 0) * betas[t].sqrt() * torch.randn_like(x)
        return parts.mismatch(x, parts.moons(1000)) < 0.07

    return model, optimizer, train


def bottleneck_autoencoder():
    """An autoencoder squeezes thirty measurements through four numbers."""
    data = parts.table("breast_cancer")
    model = nn.Sequential(
        parts.mlp(30, 64, 32, 4, activation=nn.ELU), parts.mlp(4, 32, 64, 30, activation=nn.ELU)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def train():
        for x, _ in data.batches(500, 32):
            parts.descend(optimizer, F.mse_loss(model(x), x))
        return parts.score(model, data._replace(y_val=data.x_val)) > 0.72

    return model, optimizer, train


def conditional_lsgan():
    """Both halves of a least-squares GAN in one module learn to draw a requested digit."""
    data = parts.digits()
    generator = nn.Sequential(
        *(nn.Linear(16 + 10, 96), nn.BatchNorm1d(96), leaky()),
        *(nn.Linear(96, 96), nn.BatchNorm1d(96), leaky(), nn.Linear(96, 64), nn.Sigmoid()),
    )
    judge = parts.mlp(64 + 10, 96, 64, 1, activation=leaky)
    model = nn.ModuleDict({"generator": generator, "discriminator": judge})
    optimizer = torch.optim.Adam(judge.parameters(), lr=1e-3, betas=(0.5, 0.999))
    generating = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))

    def given(x, y):
        return torch.cat([x, F.one_hot(y, 10)], 1)

    def train():
        for x, y in data.batches(900):
            fake = given(generator(given(torch.randn(64, 16), y)), y)
            parts.descend(generating, (judge(fake) - 1).square().mean())
            errors = (judge(given(x, y)) - 1).square() + judge(fake.detach()).square()
            parts.descend(optimizer, errors.mean() / 2)
        with parts.evaluating(model):
            drawn = generator(given(torch.randn(len(data.y_val), 16), data.y_val))
        return parts.neighbour_score(nn.Identity(), data._replace(x_val=drawn)) > 0.8

    return model, optimizer, train


def hinge_discriminator():
    """A spectrally normalised discriminator with a hinge loss ends in balance with its rival."""
    generator, judge = parts.mlp(6, 48, 48, 2), parts.mlp(2, 64, 64, 1, activation=leaky)
    for layer in judge[::2]:
        spectral_norm(layer)
    optimizer = torch.optim.Adam(judge.parameters(), lr=2e-3, betas=(0.0, 0.9))
    generating = torch.optim.Adam(generator.parameters(), lr=5e-4, betas=(0.0, 0.9))

    def real(rows):
        return parts.ring(rows) * torch.tensor([1.0, 0.6]) + 1

    def train():
        for _ in range(2000):
            with torch.no_grad():
                fake = generator(torch.randn(128, 6))
            on_real, on_fake = judge(torch.cat([real(128), fake])).chunk(2)
            parts.descend(optimizer, F.relu(1 - on_real).mean() + F.relu(1 + on_fake).mean())
            judge.requires_grad_(False)
            parts.descend(generating, -judge(generator(torch.randn(128, 6))).mean())
            judge.requires_grad_(True)
        with torch.no_grad():
            return parts.mismatch(generator(torch.randn(1000, 6)), real(1000)) < 0.1

    return judge, optimizer, train


def wgan_generator():
    """The generator of a WGAN with clipped weights and RMSprop learns the iris measurements."""
    data = parts.table("iris")
    generator = parts.mlp(8, 64, 64, 4, activation=leaky)
    critic = parts.mlp(4, 64, 64, 1, activation=leaky)
    optimizer = torch.optim.RMSprop(generator.parameters(), lr=3e-4)
    criticising = torch.optim.RMSprop(critic.parameters(), lr=1e-3)

    def train():
        for count, (real, _) in enumerate(data.batches(4000, 60), 1):
            fake = generator(torch.randn(60, 8)).detach()
            parts.descend(criticising, critic(fake).mean() - critic(real).mean())
            for parameter in critic.parameters():
                parameter.data.clamp_(-0.1, 0.1)
            if count % 5 == 0:
                parts.descend(optimizer, -critic(generator(torch.randn(60, 8))).mean())
        with torch.no_grad():
            return parts.mismatch(generator(torch.randn(300, 8)), data.x) < 0.65

    return generator, optimizer, train


def vae_with_kl_warm_up():
    """A convolutional VAE turns its KL term up slowly, so its loss is not comparable over time."""
    data = parts.digits(images=True)
    encoder = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, 2, 1), nn.SiLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.SiLU()),
        *(nn.Flatten(), nn.Linear(128, 12)),
    )
    decoder = nn.Sequential(
        *(nn.Linear(6, 128), nn.SiLU(), nn.Unflatten(1, (32, 2, 2))),
        *(nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.SiLU(), nn.ConvTranspose2d(16, 1, 4, 2, 1)),
    )
    model = nn.ModuleDict({"encoder": encoder, "decoder": decoder})
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    def train():
        for step, (x, _) in enumerate(data.batches(500, 48)):
            mean, spread = encoder(x).chunk(2, dim=1)
            posterior = torch.distributions.Normal(mean, F.softplus(spread) + 1e-4)
            divergence = torch.distributions.kl_divergence(
                posterior, torch.distributions.Normal(0.0, 1.0)
            )
            error = 10 * (decoder(posterior.rsample()) - x).square().sum()
            parts.descend(optimizer, (error + min(1, step / 300) * divergence.sum()) / len(x))
        with parts.evaluating(model):
            error = F.mse_loss(decoder(encoder(data.x_val)[:, :6]), data.x_val)
        return error.item() < 0.5 * data.x_val.var(0).mean().item()

    return model, optimizer, train


def flow_matching():
    """A residual network whose last layer starts at zero learns a flow from noise to digits."""
    data = parts.digits().map(lambda x: 2 * x - 1)
    blocks = [
        parts.Skip(nn.LayerNorm(128), parts.mlp(128, 128, 128, activation=nn.GELU))
        for _ in range(2)
    ]
    model = nn.Sequential(nn.Linear(65, 128), *blocks, nn.Linear(128, 64))
    nn.init.zeros_(model[-1].weight)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.98))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    def train():
        for x, _ in data.batches(800):
            noise, t = torch.randn_like(x), torch.rand(len(x), 1)
            velocity = model(torch.cat([noise.lerp(x, t), 4 * t - 2], 1))
            parts.descend(optimizer, F.mse_loss(velocity, x - noise), clip=1.0)
            average.update_parameters(model)
        x = torch.randn(360, 64)
        with torch.no_grad():
            for t in torch.arange(20) / 20:
                x += average(torch.cat([x, (4 * t - 2).expand(360, 1)], 1)) / 20
        return parts.mismatch(x, data.x_val) < 4.0

    return model, optimizer, train


def denoising_unet():
    """A tiny U-Net with an L1 loss takes noise off digits."""

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.down = parts.conv_norm(1, 8), parts.conv_norm(8, 16, stride=2)
            self.up, self.last = parts.conv_norm(24, 8), nn.Conv2d(8, 1, 1)

        def forward(self, x):
            fine = F.relu(self.first(x))
            coarse = F.interpolate(F.relu(self.down(fine)), scale_factor=2)
            return self.last(F.relu(self.up(torch.cat([fine, coarse], 1))))

    model, data = UNet(), parts.digits(images=True)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    def error(x):
        return F.l1_loss(model(x + 0.3 * torch.randn_like(x)), x)

    def train():
        for x, _ in data.batches(300, 32):
            parts.descend(optimizer, error(x))
        with parts.evaluating(model):  # the noise itself is 0.24
            return error(data.x_val).item() < 0.12

    return model, optimizer, train


CASES = (
    SoundTraining(gan_generator, FIRST_SET),
    SoundTraining(dcgan_discriminator, FIRST_SET),
    SoundTraining(wgan_with_gradient_penalty, FIRST_SET),
    SoundTraining(vae, FIRST_SET),
    SoundTraining(ddpm, FIRST_SET),
    SoundTraining(bottleneck_autoencoder, FIRST_SET),
    SoundTraining(conditional_lsgan, SECOND_SET),
    SoundTraining(hinge_discriminator, SECOND_SET),
    SoundTraining(wgan_generator, SECOND_SET),
    SoundTraining(vae_with_kl_warm_up, SECOND_SET),
    SoundTraining(flow_matching, SECOND_SET),
    SoundTraining(denoising_unet, SECOND_SET),
)
