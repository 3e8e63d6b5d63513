// Lends the stock Go client to the tests: one JSON request a line in, one JSON answer a line out.
// It uses the client's public API, leaves its time-outs and intervals alone, and judges nothing.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	rocketmq "github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/admin"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
)

type request struct {
	Op, Name, Topic, Group, Tags, Mode, Broker string
	User, Secret, Token                        string
	Servers                                    []string
	SQL, Replier, Instance                     string
	Broadcast, Ordered, Fails                  bool
	Trace, Transactional                       bool
	ByKey                                      bool   `json:"by_key"`
	FromLast                                   bool   `json:"from_last"`
	MaxRetries                                 *int32 `json:"max_retries"`
	RetryLevel                                 int    `json:"retry_level"`
	TimeoutMs                                  int    `json:"timeout_ms"`
	Queue                                      int
	Offset                                     int64
	Messages                                   []struct {
		Body       []byte
		Tag, Keys  string
		Properties map[string]string
	}
}

type object = map[string]any

const inboxMessages = 10000

var (
	ctx         = context.Background()
	producers   = map[string]rocketmq.Producer{}
	pullers     = map[string]rocketmq.PullConsumer{}
	inboxes     = map[string]chan object{}
	transactors = map[string]rocketmq.TransactionProducer{}
	closers     = map[string]func() error{}
)

func main() {
	requests, answers := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var r request
		if requests.Decode(&r) != nil {
			return
		}
		result, err := perform(r)
		answer := object{"result": result}
		if err != nil {
			answer = object{"error": err.Error()}
		}
		if answers.Encode(answer) != nil {
			return
		}
	}
}

func perform(r request) (any, error) {
	switch r.Op {
	case "producer":
		return nil, startProducer(r)
	case "push_consumer":
		return nil, startPushConsumer(r)
	case "pull_consumer":
		return nil, startPullConsumer(r)
	case "create_topic":
		return nil, createTopic(r)
	case "close":
		return nil, closers[r.Name]()
	case "send":
		return send(producers[r.Name], r)
	case "receive":
		return receive(r.Name)
	case "request":
		reply, err := producers[r.Name].Request(ctx, time.Duration(r.TimeoutMs)*time.Millisecond, messagesOf(r)[0])
		if err != nil {
			return nil, err
		}
		return reply.Body, nil
	case "read_from":
		queue := &primitive.MessageQueue{Topic: r.Topic, BrokerName: r.Broker, QueueId: r.Queue}
		pulled, err := pullers[r.Name].PullFrom(ctx, queue, r.Offset, 32)
		if err != nil {
			return nil, err
		}
		return describe(pulled.GetMessageExts()), nil
	}
	return nil, fmt.Errorf("unknown op %q", r.Op)
}

func createTopic(r request) error {
	tool, err := admin.NewAdmin(admin.WithResolver(primitive.NewPassthroughResolver(r.Servers)))
	if err != nil {
		return err
	}
	defer tool.Close()
	return tool.CreateTopic(ctx, admin.WithTopicCreate(r.Topic), admin.WithBrokerAddrCreate(r.Servers[0]))
}

// Clients of one instance share their connections and heartbeats.
func instance(r request) string {
	if r.Instance != "" {
		return r.Instance
	}
	return r.Name
}

func credentials(r request) primitive.Credentials {
	return primitive.Credentials{AccessKey: r.User, SecretKey: r.Secret, SecurityToken: r.Token}
}

func traceConfig(r request) *primitive.TraceConfig {
	return &primitive.TraceConfig{NamesrvAddrs: r.Servers, GroupName: r.Name, Credentials: credentials(r)}
}

func startProducer(r request) error {
	if r.Group == "" {
		r.Group = r.Name
	}
	options := []producer.Option{
		producer.WithNameServer(r.Servers), producer.WithGroupName(r.Group), producer.WithInstanceName(instance(r)),
		producer.WithCredentials(credentials(r)),
	}
	if r.ByKey {
		options = append(options, producer.WithQueueSelector(producer.NewHashQueueSelector()))
	}
	if r.Trace {
		options = append(options, producer.WithTrace(traceConfig(r)))
	}
	if r.Transactional {
		inboxes[r.Name] = make(chan object, inboxMessages)
		p, err := rocketmq.NewTransactionProducer(decider{inboxes[r.Name]}, options...)
		if err != nil {
			return err
		}
		transactors[r.Name], closers[r.Name] = p, p.Shutdown
		return p.Start()
	}
	p, err := rocketmq.NewProducer(options...)
	if err != nil {
		return err
	}
	producers[r.Name], closers[r.Name] = p, p.Shutdown
	return p.Start()
}

// Each message says how its transaction ends. Those that the broker asks about go to the inbox.
type decider struct{ inbox chan object }

var states = map[string]primitive.LocalTransactionState{
	"commit":   primitive.CommitMessageState,
	"rollback": primitive.RollbackMessageState,
	"unknown":  primitive.UnknowState,
}

func (decider) ExecuteLocalTransaction(message *primitive.Message) primitive.LocalTransactionState {
	return states[message.GetProperty("app-at-first")]
}

func (d decider) CheckLocalTransaction(message *primitive.MessageExt) primitive.LocalTransactionState {
	d.inbox <- describe([]*primitive.MessageExt{message})[0]
	return states[message.GetProperty("app-when-asked")]
}

func consumerOptions(r request) []consumer.Option {
	model := consumer.Clustering
	if r.Broadcast {
		model = consumer.BroadCasting
	}
	return []consumer.Option{
		consumer.WithNameServer(r.Servers),
		consumer.WithGroupName(r.Group),
		consumer.WithInstance(instance(r)),
		consumer.WithCredentials(credentials(r)),
		consumer.WithConsumerModel(model),
		consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset),
	}
}

func startPushConsumer(r request) error {
	options := append(consumerOptions(r), consumer.WithConsumerOrder(r.Ordered))
	if r.FromLast {
		options = append(options, consumer.WithConsumeFromWhere(consumer.ConsumeFromLastOffset))
	}
	if r.MaxRetries != nil {
		options = append(options, consumer.WithMaxReconsumeTimes(*r.MaxRetries))
	}
	if r.Trace {
		options = append(options, consumer.WithTrace(traceConfig(r)))
	}
	c, err := rocketmq.NewPushConsumer(options...)
	if err != nil {
		return err
	}
	inbox, replier := make(chan object, inboxMessages), producers[r.Replier]
	inboxes[r.Name], closers[r.Name] = inbox, c.Shutdown
	listener := func(call context.Context, messages ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
		for _, message := range describe(messages) {
			inbox <- message
		}
		if replier != nil {
			reply(replier, messages[0])
		}
		failures, _ := strconv.Atoi(messages[0].GetProperty("app-failures"))
		if !r.Fails || int(messages[0].ReconsumeTimes) >= failures {
			return consumer.ConsumeSuccess, nil
		}
		if r.Ordered {
			return consumer.SuspendCurrentQueueAMoment, nil
		}
		concurrently, _ := primitive.GetConcurrentlyCtx(call)
		concurrently.DelayLevelWhenNextConsume = r.RetryLevel
		return consumer.ConsumeRetryLater, nil
	}
	selector := consumer.MessageSelector{Type: consumer.TAG, Expression: r.Tags}
	if r.SQL != "" {
		selector = consumer.MessageSelector{Type: consumer.SQL92, Expression: r.SQL}
	}
	if err := c.Subscribe(r.Topic, selector, listener); err != nil {
		return err
	}
	return c.Start()
}

func reply(replier rocketmq.Producer, request *primitive.MessageExt) {
	message, err := consumer.CreateReplyMessage(request, nil)
	if err == nil {
		message.Body = append([]byte("re: "), request.Body...) // Version 2.1.2 drops the body that it is given.
		_, err = replier.SendSync(ctx, message)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
	}
}

func startPullConsumer(r request) error {
	c, err := rocketmq.NewPullConsumer(consumerOptions(r)...)
	if err != nil {
		return err
	}
	pullers[r.Name], closers[r.Name] = c, c.Shutdown
	if err := c.Subscribe(r.Topic, consumer.MessageSelector{Type: consumer.TAG, Expression: r.Tags}); err != nil {
		return err
	}
	return c.Start()
}

func messagesOf(r request) []*primitive.Message {
	var messages []*primitive.Message
	for _, fields := range r.Messages {
		message := primitive.NewMessage(r.Topic, fields.Body)
		message.WithProperty(primitive.PropertyTags, fields.Tag) // It ignores an empty value.
		message.WithProperty(primitive.PropertyKeys, fields.Keys)
		for name, value := range fields.Properties {
			message.WithProperty(name, value)
		}
		if r.Mode == "by_key" {
			message.WithShardingKey(fields.Keys)
		}
		messages = append(messages, message)
	}
	return messages
}

func send(p rocketmq.Producer, r request) ([]object, error) {
	messages := messagesOf(r)
	outcomes := []chan outcome{}
	expect := func() func(context.Context, *primitive.SendResult, error) {
		done := make(chan outcome, 1)
		outcomes = append(outcomes, done)
		return func(_ context.Context, result *primitive.SendResult, err error) { done <- outcome{result, err} }
	}
	if r.Mode == "batch" {
		result, err := p.SendSync(ctx, messages...)
		expect()(ctx, result, err)
		return receipts(outcomes)
	}
	for _, message := range messages {
		var err error
		switch r.Mode {
		case "sync", "by_key":
			var result *primitive.SendResult
			result, err = p.SendSync(ctx, message)
			expect()(ctx, result, err)
		case "transaction":
			var result *primitive.TransactionSendResult
			if result, err = transactors[r.Name].SendMessageInTransaction(ctx, message); err == nil {
				expect()(ctx, result.SendResult, nil)
			}
		case "async":
			err = p.SendAsync(ctx, expect(), message)
		case "one_way":
			err = p.SendOneWay(ctx, message)
		default:
			err = fmt.Errorf("unknown mode %q", r.Mode)
		}
		if err != nil {
			return nil, err
		}
	}
	return receipts(outcomes)
}

type outcome struct {
	result *primitive.SendResult
	err    error
}

func receipts(outcomes []chan outcome) ([]object, error) {
	all := []object{}
	for _, done := range outcomes {
		o := <-done
		if o.err != nil {
			return nil, o.err
		}
		status := "SEND_OK"
		if o.result.Status != primitive.SendOK {
			status = fmt.Sprint(o.result.Status)
		}
		all = append(all, object{
			"status":       status,
			"id":           o.result.OffsetMsgID,
			"unique_id":    o.result.MsgID,
			"queue":        o.result.MessageQueue.QueueId,
			"queue_offset": o.result.QueueOffset,
		})
	}
	return all, nil
}

func receive(name string) ([]object, error) {
	if puller, ok := pullers[name]; ok {
		polled, err := puller.Poll(ctx, 20*time.Millisecond)
		if errors.Is(err, consumer.ErrNoNewMsg) {
			return describe(nil), nil
		} else if err != nil {
			return nil, err
		}
		puller.ACK(ctx, polled, consumer.ConsumeSuccess)
		return describe(polled.GetMsgList()), nil
	}
	messages := []object{}
	for len(inboxes[name]) > 0 {
		messages = append(messages, <-inboxes[name])
	}
	return messages, nil
}

func describe(messages []*primitive.MessageExt) []object {
	all := []object{}
	for _, message := range messages {
		all = append(all, object{
			"id":           message.OffsetMsgId,
			"unique_id":    message.MsgId,
			"queue":        message.Queue.QueueId,
			"queue_offset": message.QueueOffset,
			"store_ms":     message.StoreTimestamp,
			"stored_bytes": message.StoreSize,
			"properties":   message.GetProperties(),
			"topic":        message.Topic,
			"retries":      message.ReconsumeTimes,
			"received_ms":  time.Now().UnixMilli(),
			"body":         message.Body,
		})
	}
	return all
}
