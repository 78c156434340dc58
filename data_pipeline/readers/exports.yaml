# What programs export as JSON or CSV, one message to an object or a row. docs/data.md explains the keys.
# Each value is a JMESPath expression, except the patterns under `notices` and `strip`. A message's own keys are in
# lower case.
ChatGPT:
  messages: values(mapping)
  last: current_node
  has: [message, children]
  id: id
  parent: parent
  speaker: message.author.role
  text: 'map(&{text: @}, message.content.parts)'
  leave_out:
    system or tool message: >-
      !message || !message.content.parts || (message.recipient || 'all') != 'all'
      || message.metadata.is_visually_hidden_from_conversation
  strip: {citation: '\ue200[^\ue201]{0,200}\ue201|【\d[^】]{0,200}】'}

Claude:
  messages: chat_messages
  has: [sender, uuid]
  speaker: sender
  text: content[?type == 'text'] || text
  strip: {reasoning model's thoughts: '<antThinking>[^<]*</antThinking>'}

SillyTavern:
  has: [mes, is_user]
  speaker: name
  text: mes
  leave_out: {system notice: is_system || extra.type == 'narrator'}

Slack:
  has: [ts, type, text]
  when: type == 'message' && (user || bot_id || subtype) && !conversation_id
  speaker: user_profile.real_name || user_profile.display_name || user || username
  text: text
  conversation: thread_ts || 'channel'
  leave_out:
    system notice: subtype && !contains(['thread_broadcast', 'file_share', 'me_message'], subtype)
    attachment: '!text'
  strip:
    mention: <[@#!][^<>]{1,100}>
    link: <(?:https?|mailto):[^<>|]{1,2000}(?:\|(?P<keep>[^<>]{1,500}))?>

Slack, without times:
  has: [subtype]
  leave_out: {system notice: "starts_with(to_string(subtype), 'channel_')"}

X:
  messages: '[tweet]'
  has: [full_text, id_str]
  text: full_text
  conversation: id_str
  leave_out: {forwarded message: "starts_with(full_text, 'RT @')"}
  strip: {mention: '\A(?:@\w+ )+', link: 'https?://t\.co/\w+'}

Telegram:
  has: [type]
  leave_out: {system notice: type == 'service', forwarded message: forwarded_from}
  empty: type == 'message'

Discord:
  has: [author]
  when: type(author) == 'object' || contains(keys(@), 'authorid')
  leave_out: {system notice: '!contains(`[null, "Default", "Reply", 0, 19]`, type)'}
  notices:
    system notice: (?:Pinned a message|Joined the server|Added a recipient|Removed a recipient)\.|Started a call .*
  strip: {mention or custom emoji: '<(?:@[!&]?|#|a?:\w+:)\d+>'}
  empty: '`true`'

Messenger and Instagram:
  has: [timestamp_ms]
  bytes_as_characters: true
  leave_out: {system notice: call_duration || is_unsent}
  notices:
    reaction: (?:.{1,60} )?(?:[Rr]eacted \S{1,12} to your|[Ll]iked a) message\.?
    attachment: .{1,60} (?:sent an? (?:attachment|link|photo|GIF|sticker|voice message|live location)|shared a story)\.
    system notice: ".{1,60} (?:changed the (?:theme|chat theme|group photo|group name)|named the group|set (?:the|your|\
      his|her|their) (?:own )?(?:nickname|emoji|quick reaction)|left the group|(?:started|joined|missed) (?:an?|the|\
      your) (?:video |audio )?(?:call|chat)|unsent a message)\\b.*|You are now connected on Messenger\\.?|\
      (?:The )?(?:[Vv]ideo|[Aa]udio) (?:call|chat) ended\\.?"
  empty: '`true`'

WeChat, by PyWxDump:
  has: [type_name, msg]
  speaker: talker
  conversation: room_name
  leave_out: {attachment: type_name != '文本'}

WeChat, by MemoTrace:
  has: [strcontent, type]
  speaker: remark || nickname || sender || issender
  leave_out: {attachment: "to_string(type) != '1'"}

Reddit and OpenAssistant:
  has: []
  leave_out: {deleted message: deleted == `true`}
  notices:
    deleted message: '\[(?:deleted|removed)(?: by \w+)?\]'
    attachment: \[(?:Location|Contact)\][\s\S]*|\[(?:Sticker|Photo|Video|Voice message|File|Album|スタンプ|写真|動画|ファイル|图片|视频|语音|动画表情|表情包|文件|貼圖|照片|影片)\]
