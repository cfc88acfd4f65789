"""Families of models, each written in the manner of its usual code, with a scalar loss."""

import numpy as np
import tensorflow.compat.v1 as tf

from tests.per_example.kinds import contrib, lengths_of
from tests.per_example.models import cross_entropy, dense, layer_norm, listed

KINDS, CONTRIB = {}, {}
rnn = tf.nn.rnn_cell


def sizes(x):
    dynamic = tf.shape(x)
    return [dynamic[at] if size is None else size for at, size in enumerate(x.shape.as_list())]


def conv(d, x, filters, size=3, stride=1):
    kernel = d.weight(size, size, int(x.shape[-1]), filters)
    return tf.nn.bias_add(tf.nn.conv2d(x, kernel, stride, "SAME"), d.weight(filters))


@listed(KINDS)
def causal_transformer(d):
    tokens, table = d.ids(7, 5), d.weight(7, 4)
    batch, steps = tf.shape(tokens)[0], tf.shape(tokens)[1]
    positions = tf.tile(tf.range(steps)[None], [batch, 1])
    h = tf.gather(table, tokens) + tf.gather(d.weight(8, 4), positions)

    def project(x, width):
        *start, last = sizes(x)
        flat = tf.reshape(x, [-1, last]) @ tf.reshape(d.weight(1, last, width), [-1, width])
        return tf.reshape(flat + d.weight(width), [*start, width])

    def heads(x):
        return tf.transpose(tf.reshape(x, [*sizes(x)[:2], 2, 2]), [0, 2, 1, 3])

    q, k, v = map(heads, tf.split(project(layer_norm(d, h), 12), 3, axis=2))
    scores = tf.matmul(q, k, transpose_b=True) * tf.rsqrt(2.0)
    allowed = tf.to_float(tf.range(steps)[:, None] >= tf.range(steps))
    allowed = tf.reshape(allowed, [1, 1, steps, steps])
    mixed = tf.transpose(tf.nn.softmax(scores * allowed - 1e10 * (1 - allowed)) @ v, [0, 2, 1, 3])
    h += project(tf.reshape(mixed, [*sizes(mixed)[:2], 4]), 4)
    logits = tf.matmul(tf.reshape(h, [batch * steps, 4]), table, transpose_b=True)
    return tf.reduce_mean(
        cross_entropy(tf.reshape(logits, [batch, steps, 7])[:, :-1], tokens[:, 1:])
    )


@listed(KINDS)
def vision_transformer(d):
    images = d.floats(4, 4, 2)
    batch = tf.shape(images)[0]
    patches = tf.image.extract_patches(images, [1, 2, 2, 1], [1, 2, 2, 1], [1] * 4, "VALID")
    h = dense(d, tf.reshape(patches, [batch, -1, 8]), 4)
    h = tf.concat([tf.broadcast_to(d.weight(1, 1, 4), [batch, 1, 4]), h], 1) + d.weight(1, 5, 4)
    q, k, v = (tf.einsum("btd,dhk->bhtk", layer_norm(d, h), d.weight(4, 2, 2)) for _ in range(3))
    mixed = tf.einsum("bhts,bhsk->bhtk", tf.nn.softmax(tf.einsum("bhtk,bhsk->bhts", q, k)), v)
    kept = tf.floor(0.8 + tf.random_uniform([batch, 1, 1]))
    h += kept * tf.einsum("bhtk,hkd->btd", mixed, d.weight(2, 2, 4))
    labels = tf.one_hot(d.ids(3), 3)
    return tf.losses.softmax_cross_entropy(labels, dense(d, h[:, 0], 3), label_smoothing=0.1)


@listed(KINDS)
def pointer_generator(d):
    source, targets, table = d.ids(7, 3), d.ids(7, 2), d.weight(7, 3)
    batch, memory = tf.shape(source)[0], tf.gather(table, source)
    rows, state, losses = tf.range(batch), tf.reduce_mean(memory, 1), []
    kernel, output, gate = d.weight(3, 3), d.weight(3, 5), d.weight(3, 1)
    places = tf.stack((tf.tile(tf.expand_dims(rows, 1), [1, 3]), source), axis=2)
    for target in tf.unstack(targets, axis=1):
        state = tf.tanh(state @ kernel)
        attention = tf.nn.softmax(tf.reduce_sum(memory * state[:, None], 2))
        generates = tf.sigmoid(state @ gate)
        words = tf.concat([generates * tf.nn.softmax(state @ output), tf.zeros((batch, 2))], 1)
        words += tf.scatter_nd(places, (1 - generates) * attention, [batch, 7])
        losses.append(-tf.log(tf.gather_nd(words, tf.stack((rows, target), axis=1)) + 1e-2))
    mask = tf.sequence_mask(lengths_of(d, (2, 1, 2)), 2, tf.float32)
    total = sum(loss * mask[:, step] for step, loss in enumerate(losses))
    return tf.reduce_mean(total / tf.reduce_sum(mask, 1))


@listed(KINDS)
def variational_autoencoder(d):
    x = tf.sigmoid(d.floats(4))
    mean, spread = tf.split(dense(d, x, 4), 2, 1)
    posterior = tf.distributions.Normal(mean, tf.nn.softplus(spread))
    codes = posterior.sample(2)
    likelihood = tf.distributions.Bernoulli(dense(d, codes, 4)).log_prob(tf.round(x))
    divergence = tf.distributions.kl_divergence(posterior, tf.distributions.Normal(0.0, 1.0))
    bound = tf.reduce_logsumexp(tf.reduce_sum(likelihood, 2), 0)
    return tf.reduce_mean(tf.reduce_sum(divergence, 1) - bound)


@listed(KINDS)
def vector_quantised_autoencoder(d):
    x, book = d.floats(2, 2, 2), d.weight(3, 5)
    codes = conv(d, x, 3)
    flat = tf.reshape(codes, [-1, 3])
    distances = tf.reduce_sum(flat**2, 1, True) - 2 * flat @ book + tf.reduce_sum(book**2, 0, True)
    nearest = tf.reshape(tf.argmax(-distances, 1), tf.shape(codes)[:-1])
    chosen = tf.nn.embedding_lookup(tf.transpose(book), nearest)
    decoded = conv(d, codes + tf.stop_gradient(chosen - codes), 2)
    pulls = [(decoded, x), (tf.stop_gradient(chosen), codes), (chosen, tf.stop_gradient(codes))]
    return sum(tf.reduce_mean((a - b) ** 2) for a, b in pulls)


@listed(KINDS)
def u_net(d):
    def group_norm(x):
        batch, height, width, channels = sizes(x)
        x = tf.reshape(x, [batch, height, width, 2, channels // 2])
        mean, variance = tf.nn.moments(x, [1, 2, 4], keep_dims=True)
        x = tf.reshape((x - mean) / tf.sqrt(variance + 1e-5), [batch, height, width, channels])
        return tf.nn.relu(x * d.weight(channels))

    skip = group_norm(conv(d, d.floats(4, 4, 1), 2))
    low = conv(d, tf.nn.max_pool2d(skip, 2, 2, "VALID"), 2)
    shape = tf.shape(low)
    grown = tf.stack([shape[0], shape[1] * 2, shape[2] * 2, 2])
    up = tf.nn.conv2d_transpose(low, d.weight(2, 2, 2, 2), grown, 2)
    up += tf.image.resize_bilinear(low, tf.shape(skip)[1:3])
    joined = tf.concat([tf.slice(skip, [0, 0, 0, 0], [-1, shape[1] * 2, shape[2] * 2, -1]), up], 3)
    logits = tf.nn.conv2d(joined, d.weight(1, 1, 4, 2), 1, "SAME")
    labels, predicted = tf.one_hot(d.ids(2, 4, 4), 2), tf.nn.softmax(logits)
    dice = 2 * tf.reduce_sum(labels * predicted, [1, 2]) / tf.reduce_sum(labels + predicted, [1, 2])
    flat = [tf.reshape(each, [-1, 2]) for each in (labels, logits)]
    return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits_v2(*flat)) - tf.reduce_mean(dice)


@listed(KINDS)
def spatial_transformer(d):
    images = conv(d, d.floats(3, 3, 1), 2)
    batch = tf.shape(images)[0]
    theta = tf.reshape(0.3 * tf.tanh(dense(d, tf.reshape(images, [-1, 18]), 6)), [batch, 2, 3])
    grid = [tf.reshape(each, [-1]) for each in tf.meshgrid(*[tf.linspace(-1.0, 1.0, 2)] * 2)]
    grid = tf.tile(tf.stack([*grid, tf.ones([4])])[None], tf.stack([batch, 1, 1]))
    points = 1 + tf.reshape(theta @ grid, [batch, 2, 2, 2])
    x, y = points[:, 0], points[:, 1]
    x0, y0 = (tf.clip_by_value(tf.to_int32(tf.floor(each)), 0, 1) for each in (x, y))
    rows = tf.tile(tf.reshape(tf.range(0, batch), (batch, 1, 1)), (1, 2, 2))
    left, right = (tf.gather_nd(images, tf.stack([rows, y0, x0 + step], 3)) for step in (0, 1))
    share = tf.expand_dims(x - tf.to_float(x0), 3)
    sampled = tf.reshape(tf.add_n([(1 - share) * left, share * right]), [-1, 8])
    return tf.reduce_mean(cross_entropy(dense(d, sampled, 3), d.ids(3)))


@listed(KINDS)
def capsules(d):
    def squash(x):
        squared = tf.reduce_sum(tf.square(x), -2, keepdims=True)
        return squared / (1 + squared) / tf.sqrt(squared + 1e-9) * x

    primary = squash(tf.reshape(conv(d, d.floats(2, 2, 1), 2), [-1, 4, 1, 2, 1]))
    batch = tf.shape(primary)[0]
    matrices = tf.tile(d.weight(1, 4, 3, 2, 2), [batch, 1, 1, 1, 1])
    votes = tf.matmul(matrices, tf.tile(primary, [1, 1, 3, 1, 1]), transpose_a=True)
    agreement = tf.zeros([batch, 4, 3, 1, 1])
    for _ in range(2):
        output = squash(tf.reduce_sum(tf.nn.softmax(agreement, axis=2) * votes, 1, keepdims=True))
        agreement += tf.reduce_sum(tf.stop_gradient(votes) * output, 3, keepdims=True)
    length, labels = tf.norm(tf.squeeze(output, [1, 4]), axis=2), tf.one_hot(d.ids(3), 3)
    margins = labels * tf.nn.relu(0.9 - length) ** 2 + (1 - labels) * tf.nn.relu(length - 0.1) ** 2
    return tf.reduce_mean(tf.reduce_sum(margins, 1))


@listed(KINDS)
def wavenet(d):
    def causal(x, dilation):
        batch, steps, channels = sizes(x)
        x = tf.pad(x, [[0, 0], [dilation, 0], [0, 0]])
        folded = tf.transpose(tf.reshape(x, [-1, dilation, channels]), [1, 0, 2])
        folded = tf.reshape(folded, [batch * dilation, -1, channels])
        folded = tf.nn.conv1d(folded, d.weight(2, channels, 2), 1, "VALID")
        x = tf.transpose(tf.reshape(folded, [dilation, -1, 2]), [1, 0, 2])
        return tf.reshape(x, [batch, steps, 2])

    samples = d.ids(4, 6)
    h = tf.nn.conv1d(tf.one_hot(samples, 4), d.weight(1, 4, 2), 1, "SAME")
    h += tf.tanh(causal(h, 2)) * tf.sigmoid(causal(h, 3))
    logits = tf.reshape(tf.slice(dense(d, h, 4), [0, 0, 0], [-1, 5, -1]), [-1, 4])
    return tf.reduce_mean(cross_entropy(logits, tf.reshape(samples[:, 1:], [-1])))


@listed(KINDS)
def spectrogram_classifier(d):
    spectra = tf.abs(tf.signal.stft(d.floats(16), 8, 4, pad_end=True))
    bands = tf.tensordot(spectra, tf.signal.linear_to_mel_weight_matrix(3, 5), 1)
    features = tf.signal.mfccs_from_log_mel_spectrograms(tf.log(bands + 1))[..., :2, None]
    hidden = tf.reduce_max(conv(d, features, 3), [1, 2])
    return tf.losses.sigmoid_cross_entropy(d.ids(2, 3), hidden)


@listed(KINDS)
def point_cloud(d):
    points = tf.tanh(dense(d, d.floats(5, 3), 3))
    batch = tf.shape(points)[0]
    squares = tf.reduce_sum(tf.square(points), -1, keepdims=True)
    distances = (
        squares - 2 * tf.matmul(points, points, False, True) + tf.transpose(squares, [0, 2, 1])
    )
    nearest = tf.nn.top_k(-distances, 2).indices + tf.reshape(tf.range(batch) * 5, [batch, 1, 1])
    neighbours = tf.gather(tf.reshape(points, [-1, 3]), nearest)
    centres = tf.tile(tf.expand_dims(points, -2), [1, 1, 2, 1])
    edges = conv(d, tf.concat([centres, neighbours - centres], -1), 4, 1)
    turn = tf.reshape(dense(d, tf.reduce_max(edges, [1, 2]), 9), [-1, 3, 3])
    penalty = tf.nn.l2_loss(tf.matmul(turn, turn, transpose_b=True) - np.eye(3, dtype="f"))
    return tf.reduce_mean(cross_entropy(tf.reduce_max(points @ turn, 1), d.ids(3))) + 1e-3 * penalty


@listed(KINDS)
def message_passing(d):
    nodes = dense(d, d.fed(np.float32(d.random.randn(7, 2)), [None, 2]), 3)
    graph_of, targets = d.fed(np.int32([0, 0, 1, 1, 1, 2, 2]), [None]), d.floats(1)
    edges = d.fed(np.int32([[0, 1], [2, 4], [4, 3], [3, 4], [6, 5]]), [None, 2])
    senders, receivers = edges[:, 0], edges[:, 1]
    count = tf.shape(nodes)[0]
    pairs = tf.concat([tf.gather(nodes, senders), tf.gather(nodes, receivers)], 1)
    scores = tf.exp(dense(d, pairs, 1))
    scores /= tf.gather(tf.unsorted_segment_sum(scores, receivers, count), receivers)
    nodes += tf.unsorted_segment_sum(scores * dense(d, pairs, 3), receivers, count)
    pooled = tf.unsorted_segment_mean(tf.tanh(nodes), graph_of, tf.shape(targets)[0])
    return tf.losses.huber_loss(targets, dense(d, pooled, 1))


@listed(KINDS)
def mixture_of_experts(d):
    x = d.floats(3)
    top = tf.nn.top_k(x @ d.weight(3, 4) + 0.1 * tf.random_normal([tf.shape(x)[0], 4]), 2)
    places = top.indices + tf.expand_dims(tf.range(tf.shape(x)[0]) * 4, 1)
    gates = tf.unsorted_segment_sum(tf.nn.softmax(top.values), places, tf.shape(x)[0] * 4)
    experts = tf.tanh(tf.tensordot(x, d.weight(3, 2, 4), 1))
    mixed = tf.reduce_sum(experts * tf.reshape(gates, [-1, 1, 4]), 2)
    return tf.losses.mean_squared_error(d.floats(2), mixed)


@listed(KINDS)
def actor_critic(d):
    hidden, actions = tf.tanh(dense(d, d.floats(3), 4)), d.ids(3)
    returns, old = d.floats(), d.floats()
    logits, values = dense(d, hidden, 3), tf.squeeze(dense(d, hidden, 1))
    policy = tf.distributions.Categorical(logits)
    ratio = tf.exp(policy.log_prob(actions) - old)
    gains = tf.stop_gradient(returns - values)
    clipped = tf.minimum(ratio * gains, tf.clip_by_value(ratio, 0.8, 1.2) * gains)
    taken = tf.gather(tf.reshape(logits, [-1]), tf.range(tf.shape(logits)[0]) * 3 + actions)
    critic = tf.reduce_mean(tf.square(values - returns) + tf.square(taken - returns))
    return critic - tf.reduce_mean(clipped) - 0.01 * tf.reduce_mean(policy.entropy())


@listed(KINDS)
def normalising_flow(d):
    x, kernel = d.floats(2, 2, 2), d.weight(2, 2) + np.eye(2, dtype="f")
    x = tf.nn.conv2d(x, tf.reshape(kernel, [1, 1, 2, 2]), 1, "SAME")
    volume = 4 * tf.log(tf.abs(tf.matrix_determinant(kernel)))
    first, second = tf.split(x, 2, 3)
    moves = conv(d, first, 2)
    scale = tf.sigmoid(moves[..., 1::2] + 2)
    z = tf.concat([first, (second + moves[..., 0::2]) * scale], 3)
    volume += tf.reduce_sum(tf.log(scale), [1, 2, 3])
    return tf.reduce_mean(0.5 * tf.reduce_sum(z**2, [1, 2, 3]) - volume) / np.log(2) / 8


@listed(KINDS)
def knowledge_graph(d):
    entities, triples = tf.nn.l2_normalize(d.weight(7, 3), 1), d.ids(7, 3)
    corrupted = tf.random_uniform([tf.shape(triples)[0], 2], 0, 7, tf.int32)
    heads, tails = (tf.nn.embedding_lookup(entities, triples[:, at]) for at in (0, 1))
    moved = heads + tf.nn.embedding_lookup(d.weight(7, 3), triples[:, 2])
    true = tf.reduce_sum(tf.abs(moved - tails), 1, keepdims=True)
    false = tf.reduce_sum(tf.abs(moved[:, None] - tf.gather(entities, corrupted)), 2)
    return tf.reduce_sum(tf.nn.relu(1 + true - false))


@listed(KINDS)
def biaffine_parser(d):
    words, heads, lengths = tf.tanh(dense(d, d.floats(4, 2), 3)), d.ids(4, 4), lengths_of(d)
    batch = tf.shape(words)[0]
    biased = tf.concat([words, tf.ones([batch, 4, 1])], 2)
    left = tf.reshape(tf.reshape(biased, [-1, 4]) @ d.weight(4, 3), [batch, 4, 3])
    arcs = tf.matmul(left, words, adjoint_b=True)
    rows, steps = tf.meshgrid(tf.range(batch), tf.range(4), indexing="ij")
    labels = dense(d, tf.gather_nd(words, tf.stack([rows, heads], -1)) * words, 3)
    mask = tf.sequence_mask(lengths, 4)
    chosen = [tf.boolean_mask(each, mask) for each in (heads, arcs, steps % 3, labels)]
    return sum(tf.losses.sparse_softmax_cross_entropy(*pair) for pair in (chosen[:2], chosen[2:]))


@listed(KINDS)
def physics_informed_network(d):
    x, t = d.floats(1), d.floats(1)
    hidden = tf.tanh((2 * tf.concat([x, t], 1) - [0.5, 1.0]) @ d.weight(2, 3) + d.weight(1, 3))
    u = x * (hidden @ d.weight(3, 1))
    slope, rate = tf.gradients(u, [x, t])
    third = tf.gradients(tf.gradients(slope, x), x)[0]
    return tf.reduce_mean((rate + u * slope + third) ** 2)


@listed(KINDS)
def masked_token_predictor(d):
    hidden = tf.tanh(dense(d, d.floats(4, 2), 3))
    scores = tf.matmul(hidden, hidden, transpose_b=True) - 1e4 * tf.to_float(d.ids(2, 1, 4))
    picked = tf.gather_nd(tf.nn.softmax(scores) @ hidden, d.ids(4, 2, 1), batch_dims=1)
    chances = tf.nn.log_softmax(dense(d, picked, 5))
    return -tf.reduce_mean(tf.gather_nd(chances, d.ids(5, 2, 1), batch_dims=2))


@listed(CONTRIB)
def hierarchical_attention(d):
    def encode(x, lengths):
        with tf.variable_scope(None, "level"):
            states, _ = tf.nn.dynamic_rnn(rnn.GRUCell(2), x, lengths, dtype=tf.float32)
        scores = tf.nn.softmax(tf.reduce_sum(states * d.weight(2), 2, keepdims=True), axis=1)
        return tf.reduce_sum(states * scores, 1)

    words = tf.gather(d.weight(7, 2), d.ids(7, 4, 2))
    batch = tf.shape(words)[0]
    sentences = encode(tf.reshape(words, [batch * 4, 2, 2]), tf.reshape(d.ids(3, 4), [batch * 4]))
    document = encode(tf.reshape(sentences, [batch, 4, 2]), lengths_of(d))
    return tf.reduce_mean(cross_entropy(dense(d, document, 3), d.ids(3)))


def gnmt_cell(cells):
    """Only the first layer attends, and the next one reads its attention."""

    class GnmtCell(rnn.MultiRNNCell):
        def __call__(self, inputs, state, scope=None):
            with tf.variable_scope("first"):
                inputs, first = cells[0](inputs, state[0])
            with tf.variable_scope("second"):
                inputs, second = cells[1](tf.concat([inputs, first.attention], -1), state[1])
            return inputs, (first, second)

    return GnmtCell(cells)


@listed(CONTRIB)
def gnmt(d):
    seq2seq, table = contrib("seq2seq"), d.weight(7, 2)
    source, target, labels = (tf.transpose(d.ids(7, 4)) for _ in range(3))
    lengths, target_lengths = lengths_of(d), lengths_of(d, (2, 4, 3))
    memory, _ = tf.nn.dynamic_rnn(
        rnn.BasicLSTMCell(2), tf.gather(table, source), lengths, dtype=tf.float32, time_major=True
    )
    attention = seq2seq.BahdanauAttention(2, tf.transpose(memory, [1, 0, 2]), lengths, True)
    first = seq2seq.AttentionWrapper(rnn.BasicLSTMCell(2), attention, output_attention=False)
    second = rnn.ResidualWrapper(rnn.BasicLSTMCell(2), lambda x, y: tf.split(x, [2, 2], -1)[0] + y)
    cell, batch = gnmt_cell([first, second]), tf.size(lengths)
    helper = seq2seq.TrainingHelper(tf.gather(table, target), target_lengths, time_major=True)
    decoder = seq2seq.BasicDecoder(cell, helper, cell.zero_state(batch, tf.float32))
    outputs = seq2seq.dynamic_decode(decoder, output_time_major=True)[0].rnn_output
    mask = tf.transpose(tf.sequence_mask(target_lengths, tf.shape(labels)[0], tf.float32))
    losses = cross_entropy(tf.layers.dense(outputs, 7), labels)
    return tf.reduce_sum(losses * mask) / tf.to_float(batch)
